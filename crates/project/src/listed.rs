use arrow::datatypes::DataType;

use crate::Name;

/// A table or view, as a catalog shows it to one caller.
pub struct Listed {
    pub name: Name,
    pub comment: Option<String>,
    /// For what is computed when it is read.
    pub query: Option<String>,
    pub columns: Vec<ListedColumn>,
    /// Positions in `columns`.
    pub key: Vec<usize>,
    /// Rows and bytes, if it is stored and the caller reads all of it.
    pub size: Option<(u64, u64)>,
}

pub struct ListedColumn {
    pub name: String,
    pub kind: DataType,
    pub not_null: bool,
    pub comment: Option<String>,
}
