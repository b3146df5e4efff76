//! A timestamp plus or minus an `INTERVAL`. Arrow's fails when whole days lead to a reading that a
//! clock change skips or repeats, and consults the calendar even for minutes.

use std::sync::{Arc, LazyLock};

use arrow::array::{ArrayRef, AsArray, Int64Array};
use arrow::compute::{cast, try_binary};
use arrow::datatypes::{
    DataType, Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType, IntervalUnit, TimeUnit,
};
use arrow::error::ArrowError;
use datafusion::common::{Result, ScalarValue};
use datafusion::logical_expr::{
    BinaryExpr, ColumnarValue, Expr, Operator, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature, Volatility,
};
use penstock_timeline::{Period, Zone};

use super::{map_values, zone_of};

/// Its arguments are the time and the interval.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Shifting {
    pub subtracts: bool,
}

impl Shifting {
    /// The call that stands in for `operation`, whose operands have the given types.
    pub(crate) fn replacing(operation: &BinaryExpr, types: [&DataType; 2]) -> Option<Expr> {
        let is_shift = |time: &DataType, interval: &DataType| {
            matches!(
                time,
                DataType::Timestamp(TimeUnit::Microsecond | TimeUnit::Nanosecond, Some(_))
            ) && *interval == DataType::Interval(IntervalUnit::MonthDayNano)
        };
        let operands = match operation.op {
            Operator::Plus | Operator::Minus if is_shift(types[0], types[1]) => {
                [&operation.left, &operation.right]
            }
            Operator::Plus if is_shift(types[1], types[0]) => [&operation.right, &operation.left],
            _ => return None,
        };
        let shifting = Shifting { subtracts: operation.op == Operator::Minus };
        Some(ScalarUDF::from(shifting).call(operands.map(|operand| *operand.clone()).into()))
    }
}

impl ScalarUDFImpl for Shifting {
    fn name(&self) -> &str {
        if self.subtracts { "subtract_interval" } else { "add_interval" }
    }

    fn signature(&self) -> &Signature {
        static SIGNATURE: LazyLock<Signature> =
            LazyLock::new(|| Signature::any(2, Volatility::Immutable));
        &SIGNATURE
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[0].clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let data_type = call.args[0].data_type();
        let zone = zone_of(&data_type).unwrap_or(Zone::UTC);
        let per_micro = if matches!(data_type, DataType::Timestamp(TimeUnit::Nanosecond, _)) {
            1000
        } else {
            1
        };
        let shift = |time: i64, interval: IntervalMonthDayNano| {
            let interval = if self.subtracts { interval.checked_neg() } else { Some(interval) };
            let moved = interval.and_then(|IntervalMonthDayNano { months, days, nanoseconds }| {
                let elapsed = if per_micro == 1 { nanoseconds / 1000 } else { nanoseconds };
                if months == 0 && days == 0 {
                    return time.checked_add(elapsed);
                }
                let micros =
                    Period { months, days, micros: 0 }.after(time.div_euclid(per_micro), zone)?;
                micros
                    .checked_mul(per_micro)?
                    .checked_add(time.rem_euclid(per_micro))?
                    .checked_add(elapsed)
            });
            moved.ok_or_else(|| ArrowError::ComputeError("the time is out of range".into()))
        };
        let integers = |times: &ArrayRef| {
            cast(times, &DataType::Int64).map(|it| it.as_primitive::<Int64Type>().clone())
        };
        let typed = |times: Int64Array| Ok(cast(&(Arc::new(times) as ArrayRef), &data_type)?);
        if let ColumnarValue::Scalar(ScalarValue::IntervalMonthDayNano(Some(interval))) =
            call.args[1]
        {
            return map_values(&call.args[0], |times| {
                typed(integers(times)?.try_unary(|time| shift(time, interval))?)
            });
        }
        let [times, intervals] = [0, 1].map(|at| call.args[at].to_array(call.number_rows));
        let moved = try_binary(
            &integers(&times?)?,
            intervals?.as_primitive::<IntervalMonthDayNanoType>(),
            shift,
        )?;
        Ok(typed(moved)?.into())
    }
}
