//! Values have no declared type: text is read as whatever it meets.

use std::cmp::Ordering;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Result};
use arrow::array::{
    ArrayRef, BooleanArray, Int32Array, Int64Array, ListArray, RecordBatch, StringArray,
};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::Field;
use penstock_render::postgres::{parse_array, parse_bool};
use sqlparser::ast::Ident;

#[derive(Clone, Default)]
pub enum Value {
    #[default]
    Null,
    Bool(bool),
    Int(i64),
    Text(Rc<str>),
    /// An oid that shows as its object's name.
    Named(i64, Rc<str>),
    /// With the subscript of its first element.
    Array(i64, Rc<[Value]>),
}

macro_rules! value_from {
    ($($from:ty => $make:expr),*) => {
        $(impl From<$from> for Value {
            fn from(it: $from) -> Self {
                $make(it)
            }
        })*
    };
}

value_from! {
    bool => Value::Bool,
    i64 => Value::Int,
    i32 => |it: i32| Value::Int(it.into()),
    usize => |it| Value::Int(it as i64),
    &str => |it: &str| Value::Text(it.into()),
    &String => |it: &String| Value::Text(it.as_str().into()),
    String => |it: String| Value::Text(it.into()),
    Vec<Value> => |it: Vec<Value>| Value::Array(1, it.into()),
    () => |()| Value::Null
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map_or(Value::Null, T::into)
    }
}

impl Value {
    pub fn is_null(&self) -> bool {
        matches!(self, Value::Null)
    }

    /// About how many plain values it is as large as.
    pub fn weight(&self) -> usize {
        match self {
            Value::Text(it) => it.len() / size_of::<Value>(),
            Value::Array(_, all) => all.iter().map(|it| 1 + it.weight()).sum(),
            _ => 0,
        }
    }

    pub fn text(&self) -> Option<Rc<str>> {
        Some(match self {
            Value::Null => return None,
            Value::Bool(it) => it.to_string().into(),
            Value::Int(it) => it.to_string().into(),
            Value::Text(it) | Value::Named(_, it) => it.clone(),
            Value::Array(_, all) => {
                let texts: Vec<_> =
                    all.iter().map(|it| it.text().unwrap_or("NULL".into())).collect();
                format!("{{{}}}", texts.join(",")).into()
            }
        })
    }

    pub fn int(&self) -> Option<i64> {
        match self {
            Value::Int(it) | Value::Named(it, _) => Some(*it),
            Value::Bool(it) => Some((*it).into()),
            Value::Text(it) => it.trim().parse().ok(),
            _ => None,
        }
    }

    pub fn truth(&self) -> Option<bool> {
        match self {
            Value::Bool(it) => Some(*it),
            other => parse_bool(&other.text()?),
        }
    }

    pub fn elements(&self) -> Option<(i64, Rc<[Value]>)> {
        match self {
            Value::Array(first, all) => Some((*first, all.clone())),
            other => Some((1, parse_array(&other.text()?)?.into_iter().map(Value::from).collect())),
        }
    }

    /// `None` if either is NULL.
    pub fn compare(&self, other: &Value) -> Option<Ordering> {
        match (self, other) {
            (Value::Text(one), Value::Text(other)) => Some(one.cmp(other)),
            (Value::Bool(_), _) | (_, Value::Bool(_)) => Some(self.truth()?.cmp(&other.truth()?)),
            _ => match self.int().zip(other.int()) {
                Some((one, other)) => Some(one.cmp(&other)),
                None => Some(self.text()?.cmp(&other.text()?)),
            },
        }
    }

    /// The same for values that are equal.
    pub fn key(&self) -> Option<Rc<str>> {
        match self {
            Value::Named(oid, _) => Value::Int(*oid).text(),
            other => other.text(),
        }
    }

    /// Unlike `compare` it is a total order, even in a column of mixed types.
    pub fn sort_key(&self) -> (Option<i64>, Option<Rc<str>>) {
        match self {
            Value::Int(_) | Value::Named(..) | Value::Bool(_) => (self.int(), None),
            other => (None, other.text()),
        }
    }
}

pub type Row = Vec<Value>;

#[derive(Clone)]
pub struct Column {
    pub table: Rc<str>,
    pub name: Rc<str>,
}

pub fn is_called(ident: &Ident, name: &str) -> bool {
    if ident.quote_style.is_some() {
        ident.value == name
    } else {
        ident.value.eq_ignore_ascii_case(name)
    }
}

/// Where the column with this name, perhaps qualified, is.
pub fn position(columns: &[Column], parts: &[Ident]) -> Option<usize> {
    let (name, qualifiers) = parts.split_last()?;
    columns.iter().position(|it| {
        is_called(name, &it.name)
            && qualifiers.last().is_none_or(|table| is_called(table, &it.table))
    })
}

#[derive(Clone, Default)]
pub struct Table {
    pub columns: Vec<Column>,
    pub rows: Rc<Vec<Row>>,
}

impl Table {
    pub fn new<S: Into<Rc<str>>>(
        names: impl IntoIterator<Item = S>,
        rows: impl IntoIterator<Item = Row>,
    ) -> Self {
        let columns = names.into_iter().map(|name| Column { table: "".into(), name: name.into() });
        Table { columns: columns.collect(), rows: Rc::new(rows.into_iter().collect()) }
    }

    /// One row, with a value of each column that has any.
    pub fn sample(self) -> Self {
        let first =
            |at: usize| self.rows.iter().map(|it| &it[at]).find(|it| !it.is_null()).cloned();
        let row = (0..self.columns.len()).map(|at| first(at).unwrap_or_default()).collect();
        Table { rows: Rc::new(vec![row]), ..self }
    }

    pub fn first_column(&self) -> Vec<Value> {
        self.rows.iter().map(|it| it.first().cloned().into()).collect()
    }

    pub fn to_batch(&self) -> Result<RecordBatch> {
        let columns = self.columns.iter().enumerate().map(|(at, column)| {
            (&*column.name, array(&Vec::from_iter(self.rows.iter().map(|it| &it[at]))), true)
        });
        RecordBatch::try_from_iter_with_nullable(columns).context("a query needs a column")
    }
}

/// In the type of the first value that is not NULL.
fn array(values: &[&Value]) -> ArrayRef {
    match values.iter().find(|it| !it.is_null()) {
        Some(Value::Bool(_)) => {
            Arc::new(BooleanArray::from_iter(values.iter().map(|it| it.truth())))
        }
        Some(Value::Int(_)) => {
            let wide = Int64Array::from_iter(values.iter().map(|it| it.int()));
            let narrow = wide
                .iter()
                .map(|it| it.map(i32::try_from).transpose())
                .collect::<Result<Int32Array, _>>();
            narrow.map_or(Arc::new(wide), |it| Arc::new(it))
        }
        Some(Value::Array(..)) => {
            let lists: Vec<_> = values.iter().map(|it| it.elements().map(|it| it.1)).collect();
            let items = array(&Vec::from_iter(lists.iter().flatten().flat_map(|it| it.iter())));
            let offsets = OffsetBuffer::from_lengths(
                lists.iter().map(|it| it.as_ref().map_or(0, |it| it.len())),
            );
            let field = Field::new_list_field(items.data_type().clone(), true);
            Arc::new(ListArray::new(
                field.into(),
                offsets,
                items,
                Some(lists.iter().map(Option::is_some).collect()),
            ))
        }
        _ => Arc::new(StringArray::from_iter(values.iter().map(|it| it.text()))),
    }
}
