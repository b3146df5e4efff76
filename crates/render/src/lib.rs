//! A query's rows as CSV, JSON or an Arrow stream, for the command line and the server alike.

mod cells;
mod csv;
mod json;
mod parquet;
pub mod postgres;
mod stream;
mod values;

pub use cells::each_row;
pub use csv::csv;
pub use json::{exact_json_lines, json_arrays, json_lines};
pub use parquet::parquet;
pub use stream::{arrow_stream, plain_batch, plain_schema};
pub use values::JSON_MARK;

pub type Batches<'a> = &'a mut dyn Iterator<Item = anyhow::Result<arrow::array::RecordBatch>>;
