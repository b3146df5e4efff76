//! SQL on DataFusion: sessions, Penstock's types and functions, table providers and row rules.

mod catalog;
mod errors;
mod files;
mod functions;
mod provider;
mod pushdown;
mod rewrite;
mod rules;
mod session;
mod syntax;
mod types;

pub use catalog::Catalog;
pub use errors::{is_out_of_memory, message};
pub use files::{FileRejects, FileTable};
pub use functions::{Conversion, Shifting, bucket_of_call, period_of, zone_of};
pub use provider::StoredTable;
pub use rules::Rules;
pub use session::{Effort, Rows, Session, Stop};
pub use syntax::parameters::{Parameters, bind};
pub use syntax::parse;
pub use types::{conform, stored_type};
