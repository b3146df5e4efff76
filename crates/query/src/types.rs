//! The types that queries give, and the types that tables store.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Field, FieldRef, SchemaRef, TimeUnit};
use datafusion::common::Result;
use datafusion::logical_expr::planner::{ExprPlanner, PlannerResult, TypePlanner};
use datafusion::logical_expr::{Expr, cast};
use datafusion::sql::sqlparser::ast;
use penstock_project::ColumnType;
use penstock_timeline::Zone;

/// Makes every SQL timestamp an instant in microseconds, read in the project's zone.
#[derive(Debug)]
pub(crate) struct Types(pub Zone);

impl TypePlanner for Types {
    fn plan_type_field(&self, sql: &ast::DataType) -> Result<Option<FieldRef>> {
        let kind = match sql {
            ast::DataType::Timestamp(..) | ast::DataType::Datetime(_) => ColumnType::Timestamp,
            ast::DataType::JSON | ast::DataType::JSONB => ColumnType::Json,
            _ => return Ok(None),
        };
        Ok(Some(Arc::new(Field::new("", kind.arrow(self.0), true))))
    }
}

impl ExprPlanner for Types {
    /// The same instant, on that zone's clock. DataFusion would give a time with no zone.
    fn plan_at_time_zone(&self, arguments: Vec<Expr>) -> Result<PlannerResult<Vec<Expr>>> {
        if let [Expr::Literal(zone, _), time] = &arguments[..]
            && let Some(Some(zone)) = zone.try_as_str()
        {
            let kind = DataType::Timestamp(TimeUnit::Microsecond, Some(zone.into()));
            return Ok(PlannerResult::Planned(cast(time.clone(), kind)));
        }
        Ok(PlannerResult::Original(arguments))
    }
}

/// The Delta type that holds a query's type, if there is one.
pub fn stored_type(data_type: &DataType, zone: Zone) -> Option<DataType> {
    use DataType::*;
    let field = |name: &str, field: &FieldRef| {
        Some(Field::new(name, stored_type(field.data_type(), zone)?, true))
    };
    Some(match data_type {
        Boolean | Int8 | Int16 | Int32 | Int64 | Float32 | Float64 | Date32 => data_type.clone(),
        UInt8 | UInt16 | UInt32 | UInt64 => Int64,
        Float16 => Float32,
        &(Decimal32(precision, scale @ 0..)
        | Decimal64(precision, scale @ 0..)
        | Decimal128(precision, scale @ 0..)) => Decimal128(precision, scale),
        Null | Utf8 | LargeUtf8 | Utf8View => Utf8,
        Binary | LargeBinary | BinaryView | FixedSizeBinary(_) => Binary,
        Date64 => Date32,
        Timestamp(..) => Timestamp(TimeUnit::Microsecond, Some(zone.to_string().into())),
        Dictionary(_, values) => stored_type(values, zone)?,
        List(element) | LargeList(element) | FixedSizeList(element, _) => {
            List(field("element", element)?.into())
        }
        Struct(fields) => {
            Struct(fields.iter().map(|it| field(it.name(), it)).collect::<Option<_>>()?)
        }
        _ => return None,
    })
}

/// `batch` with the types of `schema`. A value that does not fit is an error.
pub fn conform(batch: &RecordBatch, schema: &SchemaRef) -> Result<RecordBatch> {
    let exactly = CastOptions { safe: false, ..CastOptions::default() };
    let pairs = batch.columns().iter().zip(schema.fields());
    let columns =
        pairs.map(|(column, field)| cast_with_options(column, field.data_type(), &exactly));
    Ok(RecordBatch::try_new(schema.clone(), columns.collect::<Result<_, _>>()?)?)
}
