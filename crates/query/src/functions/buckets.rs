//! `date_trunc` and `date_bin`, computed by the same buckets as a view's intervals.

use std::sync::Arc;

use arrow::array::AsArray;
use arrow::datatypes::{DataType, IntervalUnit, TimeUnit, TimestampMicrosecondType};
use datafusion::common::{Result, ScalarValue, exec_datafusion_err, plan_err};
use datafusion::logical_expr::{
    ColumnarValue, Documentation, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility,
};
use penstock_timeline::{Bucket, CALENDAR, Range, Zone};

use super::{map_values, period_of, zone_of};

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Bucketing {
    /// Gives the name and the documentation, and still handles times of day.
    stock: Arc<ScalarUDF>,
    zone: Arc<str>,
    signature: Signature,
}

/// The buckets of a call to `function`, given its first and third argument.
pub fn bucket_of_call(
    function: &str,
    size: &ScalarValue,
    origin: Option<&ScalarValue>,
    zone: Zone,
) -> Option<Bucket> {
    match (function, origin) {
        ("date_trunc", _) => Bucket::truncating(size.try_as_str()??, zone),
        ("date_bin", None) => Bucket::binning(period_of(size)?, None, zone),
        ("date_bin", Some(ScalarValue::TimestampMicrosecond(Some(origin), _))) => {
            Bucket::binning(period_of(size)?, Some(*origin), zone)
        }
        _ => None,
    }
}

impl Bucketing {
    pub fn replacing(stock: Arc<ScalarUDF>, zone: Zone) -> Arc<ScalarUDF> {
        let signature = Signature::user_defined(Volatility::Immutable);
        Arc::new(Bucketing { stock, zone: zone.to_string().into(), signature }.into())
    }

    fn is_bin(&self) -> bool {
        self.name() == "date_bin"
    }

    fn usage(&self) -> &str {
        match self.is_bin() {
            true => {
                "date_bin takes a constant INTERVAL above zero, a TIMESTAMP, and optionally a constant \
                     origin; a stride in months has no days, and its origin starts a month"
            }
            false => {
                "date_trunc takes a constant unit (microsecond, millisecond, second, minute, hour, \
                      day, week, month, quarter or year) and a TIMESTAMP"
            }
        }
    }
}

impl ScalarUDFImpl for Bucketing {
    fn name(&self) -> &str {
        self.stock.name()
    }

    fn aliases(&self) -> &[String] {
        self.stock.aliases()
    }

    fn documentation(&self) -> Option<&Documentation> {
        self.stock.documentation()
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        use DataType::{Date32, Interval, Null, Time32, Time64, Timestamp, Utf8};
        let time = match types.get(1).filter(|_| types.len() <= 2 + usize::from(self.is_bin())) {
            Some(Timestamp(_, zone)) => Timestamp(TimeUnit::Microsecond, zone.clone()),
            Some(time @ (Time32(_) | Time64(_))) => time.clone(),
            Some(other) if other.is_string() || matches!(other, Date32 | Null) => {
                Timestamp(TimeUnit::Microsecond, Some(self.zone.clone()))
            }
            _ => return plan_err!("{}", self.usage()),
        };
        let size = if self.is_bin() { Interval(IntervalUnit::MonthDayNano) } else { Utf8 };
        Ok([size, time.clone(), time][..types.len()].into())
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[1].clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let data_type = call.args[1].data_type();
        if !matches!(data_type, DataType::Timestamp(..)) {
            return self.stock.invoke_with_args(call);
        }
        let zone = zone_of(&data_type).unwrap_or(Zone::UTC);
        let bucket = match &call.args[..] {
            [ColumnarValue::Scalar(size), _] => bucket_of_call(self.name(), size, None, zone),
            [ColumnarValue::Scalar(size), _, ColumnarValue::Scalar(origin)] => {
                bucket_of_call(self.name(), size, Some(origin), zone)
            }
            _ => None,
        };
        let bucket = bucket.ok_or_else(|| exec_datafusion_err!("{}", self.usage()))?;
        map_values(&call.args[1], |times| {
            // Neighbouring rows are mostly in one bucket, so the calendar is seldom consulted.
            let last = std::cell::Cell::new(Range::new(0, 0));
            let floor = |time| {
                if !last.get().contains(time) {
                    if !CALENDAR.contains(time) {
                        return Err(exec_datafusion_err!(
                            "{} of a time outside the years 1 to 9999",
                            self.name()
                        ));
                    }
                    last.set(bucket.around(time));
                }
                Ok(last.get().start)
            };
            let starts = times
                .as_primitive::<TimestampMicrosecondType>()
                .try_unary::<_, TimestampMicrosecondType, _>(floor)?;
            Ok(Arc::new(starts.with_data_type(data_type)))
        })
    }
}
