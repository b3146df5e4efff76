//! SQL on DataFusion: sessions, Penstock's types and functions, table providers and row rules.

mod catalog;
mod errors;
pub mod fence;
mod files;
mod functions;
mod meter;
mod provider;
mod pushdown;
mod rewrite;
mod rules;
mod session;
mod syntax;
mod types;
mod wall_clock;

pub use catalog::Catalog;
pub use errors::{is_out_of_memory, is_storage_failure, message};
pub use files::{FileRejects, FileTable};
pub use functions::{Conversion, Shifting, bucket_of_call, period_of, zone_of};
pub use meter::Meter;
pub use provider::StoredTable;
pub use rules::Rules;
pub use session::{Effort, Rows, Session, Stop};
pub use syntax::parameters::{Parameter, Parameters, bind, parameter_names};
pub use syntax::parse;
pub use types::{conform, stored_type};
pub use wall_clock::wall_clock_of;

/// Of a thread that plans or runs a query. A long chain of operators is a deep tree.
pub const STACK_BYTES: usize = 64 << 20;
