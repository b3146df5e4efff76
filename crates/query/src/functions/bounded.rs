//! Functions that make a value of any size from a number. Their memory is outside the pool, so one
//! mistyped count could take down a whole server.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray};
use arrow::compute::cast;
use arrow::datatypes::{DataType, FieldRef, Int64Type, IntervalMonthDayNanoType, TimeUnit};
use datafusion::common::{Result, exec_err};
use datafusion::logical_expr::{
    ColumnarValue, Documentation, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature,
};

pub(super) const NAMES: [&str; 7] =
    ["repeat", "lpad", "rpad", "array_repeat", "array_resize", "range", "generate_series"];
/// For one batch of rows.
const MAX_BYTES: f64 = (256 << 20) as f64;
const NANOS_PER_DAY: f64 = 86_400e9;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct Bounded(Arc<ScalarUDF>);

impl Bounded {
    pub fn replacing(stock: Arc<ScalarUDF>) -> Arc<ScalarUDF> {
        Arc::new(Bounded(stock).into())
    }

    fn result_bytes(&self, arguments: &[ArrayRef]) -> Result<f64> {
        let numbers = |at: usize| numbers(&arguments[at]);
        let total = |counts: Vec<f64>| counts.into_iter().map(|count| count.max(0.0)).sum::<f64>();
        Ok(match (self.name(), arguments) {
            ("repeat", [text, _]) => {
                let text = cast(text, &DataType::Utf8View)?;
                let lengths = text.as_string_view().lengths();
                total(
                    lengths
                        .zip(numbers(1)?)
                        .map(|(length, count)| f64::from(length) * count)
                        .collect(),
                )
            }
            ("lpad" | "rpad", [_, _, ..]) => total(numbers(1)?),
            ("array_repeat" | "array_resize", [_, _, ..]) => 16.0 * total(numbers(1)?),
            (_, [_]) => 8.0 * total(numbers(0)?),
            (_, [start, _, step @ ..]) if *start.data_type() != DataType::Date32 => {
                let steps = if step.is_empty() { vec![1.0; start.len()] } else { numbers(2)? };
                let spans =
                    numbers(1)?.into_iter().zip(numbers(0)?).map(|(stop, start)| stop - start);
                8.0 * total(
                    spans
                        .zip(steps)
                        .filter(|(_, step)| *step != 0.0)
                        .map(|(span, step)| span / step)
                        .collect(),
                )
            }
            _ => 0.0,
        })
    }
}

/// Times and intervals count in nanoseconds, and NULL as nothing.
fn numbers(values: &ArrayRef) -> Result<Vec<f64>> {
    if let Some(intervals) = values.as_primitive_opt::<IntervalMonthDayNanoType>() {
        let nanos = intervals.iter().map(Option::unwrap_or_default).map(|it| {
            (f64::from(it.months) * 30.0 + f64::from(it.days)) * NANOS_PER_DAY
                + it.nanoseconds as f64
        });
        return Ok(nanos.collect());
    }
    let unit = match values.data_type() {
        DataType::Timestamp(TimeUnit::Second, _) => 1e9,
        DataType::Timestamp(TimeUnit::Millisecond, _) => 1e6,
        DataType::Timestamp(TimeUnit::Microsecond, _) => 1e3,
        _ => 1.0,
    };
    let integers = cast(values, &DataType::Int64)?;
    Ok(integers
        .as_primitive::<Int64Type>()
        .iter()
        .map(|it| it.map_or(f64::NAN, |it| it as f64 * unit))
        .collect())
}

impl ScalarUDFImpl for Bounded {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn aliases(&self) -> &[String] {
        self.0.aliases()
    }

    fn documentation(&self) -> Option<&Documentation> {
        self.0.documentation()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        self.0.coerce_types(types)
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.0.return_type(types)
    }

    fn return_field_from_args(&self, call: ReturnFieldArgs) -> Result<FieldRef> {
        self.0.return_field_from_args(call)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        if self.result_bytes(&ColumnarValue::values_to_arrays(&call.args)?)? > MAX_BYTES {
            return exec_err!("{}() would make over 256 MiB of values at once", self.name());
        }
        self.0.invoke_with_args(call)
    }
}
