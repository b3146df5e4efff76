//! Functions that replace DataFusion's where those ignore the time zone, let integers wrap or take
//! memory without bound; sketches; and JSON.

mod arithmetic;
mod bounded;
mod buckets;
mod coalesce;
mod conversion;
mod json;
mod series;
mod shifting;
mod sketches;
mod sum;

use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue};
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::ColumnarValue;
use penstock_timeline::{MILLISECOND, Period, Zone};

pub(crate) use arithmetic::CheckedArithmetic;
pub use buckets::bucket_of_call;
pub use conversion::Conversion;
pub use shifting::Shifting;

pub(crate) fn register(registry: &mut SessionState, zone: Zone) -> Result<()> {
    for name in ["date_trunc", "date_bin"] {
        registry.register_udf(buckets::Bucketing::replacing(registry.udf(name)?, zone))?;
    }
    for name in bounded::NAMES {
        registry.register_udf(bounded::Bounded::replacing(registry.udf(name)?))?;
    }
    registry.register_udf(coalesce::Coalesce::replacing(registry.udf("coalesce")?))?;
    registry.register_udaf(sum::CheckedSum::replacing(registry.udaf("sum")?))?;
    for name in ["generate_series", "range"] {
        let stock = registry.table_functions()[name].function().clone();
        registry.register_udtf(name, Arc::new(series::Series { stock, zone }));
    }
    sketches::register(registry)?;
    json::register(registry)
}

/// The zone that a timestamp type is labelled with.
pub fn zone_of(data_type: &DataType) -> Option<Zone> {
    match data_type {
        DataType::Timestamp(_, Some(zone)) => zone.parse().ok(),
        _ => None,
    }
}

/// An `INTERVAL` of whole microseconds.
pub fn period_of(interval: &ScalarValue) -> Option<Period> {
    match interval {
        ScalarValue::IntervalMonthDayNano(Some(it)) if it.nanoseconds % 1000 == 0 => {
            Some(Period { months: it.months, days: it.days, micros: it.nanoseconds / 1000 })
        }
        ScalarValue::IntervalDayTime(Some(it)) => Some(Period {
            months: 0,
            days: it.days,
            micros: i64::from(it.milliseconds) * MILLISECOND,
        }),
        ScalarValue::IntervalYearMonth(Some(months)) => {
            Some(Period { months: *months, ..Period::ZERO })
        }
        _ => None,
    }
}

/// Applies `function` to an argument's values, and gives a scalar for a scalar.
pub(crate) fn map_values(
    argument: &ColumnarValue,
    function: impl FnOnce(&ArrayRef) -> Result<ArrayRef>,
) -> Result<ColumnarValue> {
    Ok(match argument {
        ColumnarValue::Array(array) => function(array)?.into(),
        ColumnarValue::Scalar(value) => {
            ScalarValue::try_from_array(&function(&value.to_array()?)?, 0)?.into()
        }
    })
}
