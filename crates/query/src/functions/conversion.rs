//! Casts to and from timestamps that Arrow would get wrong for an instant in a project's zone.

use std::sync::{Arc, LazyLock};

use arrow::array::{Array, ArrayRef, AsArray, TimestampMicrosecondArray};
use arrow::compute::{CastOptions, cast_with_options};
use arrow::datatypes::{DataType, Float64Type, TimeUnit, TimestampMicrosecondType};
use datafusion::common::{Result, exec_err};
use datafusion::logical_expr::{
    ColumnarValue, Expr, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};
use penstock_decode::TimeParser;
use penstock_project::InputOptions;
use penstock_timeline::{CALENDAR, SECOND, Zone};

use super::{map_values, zone_of};

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Conversion {
    kind: Kind,
    to: DataType,
    /// For `TRY_CAST`: NULL in place of an error.
    lenient: bool,
}

#[derive(Debug, PartialEq, Eq, Hash)]
enum Kind {
    /// Arrow would take the number for microseconds.
    EpochSeconds,
    /// Arrow would fail on a day whose midnight a clock change skips or repeats.
    DayStart,
    /// Arrow would read the clock in UTC when it drops the zone.
    WallClock,
    /// Arrow would fail on a reading that a clock change skips or repeats.
    FromWallClock,
    /// Arrow would fail on those too, and on spellings that input may have.
    Text,
}

impl Conversion {
    /// The call that stands in for casting `value`, if that cast needs one.
    pub(crate) fn replacing(
        value: &Expr,
        from: &DataType,
        to: &DataType,
        lenient: bool,
    ) -> Option<Expr> {
        let kind = match (from, to) {
            (_, DataType::Timestamp(TimeUnit::Microsecond, Some(_))) if from.is_numeric() => {
                Kind::EpochSeconds
            }
            (_, DataType::Timestamp(TimeUnit::Microsecond, Some(_))) if from.is_string() => {
                Kind::Text
            }
            (DataType::Date32, DataType::Timestamp(_, Some(_))) => Kind::DayStart,
            (DataType::Timestamp(_, Some(_)), DataType::Timestamp(_, None)) => Kind::WallClock,
            (DataType::Timestamp(_, None), DataType::Timestamp(_, Some(_))) => Kind::FromWallClock,
            _ => return None,
        };
        Some(
            ScalarUDF::from(Conversion { kind, to: to.clone(), lenient }).call(vec![value.clone()]),
        )
    }

    /// The zone in which `function` turns a DATE into its first instant, if that is what it does.
    pub fn day_start_zone(function: &ScalarUDF) -> Option<Zone> {
        let conversion = function.inner().downcast_ref::<Conversion>()?;
        zone_of(&conversion.to).filter(|_| conversion.kind == Kind::DayStart)
    }

    fn convert(&self, values: &ArrayRef) -> Result<ArrayRef> {
        let options = CastOptions { safe: self.lenient, ..CastOptions::default() };
        let zone = zone_of(&self.to).or(zone_of(values.data_type())).unwrap_or(Zone::UTC);
        let micros: TimestampMicrosecondArray = match (&self.kind, values.data_type()) {
            (Kind::WallClock | Kind::FromWallClock, DataType::Timestamp(_, label)) => {
                let micros = cast_with_options(
                    values,
                    &DataType::Timestamp(TimeUnit::Microsecond, label.clone()),
                    &options,
                )?;
                micros.as_primitive::<TimestampMicrosecondType>().unary(|time| match self.kind {
                    Kind::WallClock => zone.local(time),
                    _ if CALENDAR.contains(time) => zone.instant(time),
                    _ => time,
                })
            }
            (Kind::Text, _) => {
                let mut parser = TimeParser::new(zone, &InputOptions::default());
                let mut read = |text: &str| match parser.instant(text.trim().as_bytes()) {
                    Err(_) if self.lenient => Ok(None),
                    Err(_) => exec_err!(
                        "'{text}' is not a time; write ISO 8601, or use to_timestamp(text, format)"
                    ),
                    Ok(instant) => Ok(Some(instant)),
                };
                let texts = cast_with_options(values, &DataType::Utf8View, &options)?;
                texts
                    .as_string_view()
                    .iter()
                    .map(|text| text.map_or(Ok(None), &mut read))
                    .collect::<Result<_>>()?
            }
            (Kind::DayStart, _) => TimestampMicrosecondArray::new(
                penstock_store::instants(values, zone),
                values.nulls().cloned(),
            ),
            _ => {
                let seconds = cast_with_options(values, &DataType::Float64, &options)?;
                let micros = seconds.as_primitive::<Float64Type>().unary_opt(|seconds| {
                    let whole = (seconds.floor() as i64)
                        .checked_mul(SECOND)
                        .filter(|_| seconds.is_finite())?;
                    CALENDAR
                        .contains(whole)
                        .then(|| whole + ((seconds - seconds.floor()) * 1e6).round() as i64)
                });
                if !self.lenient && micros.null_count() > values.null_count() {
                    return exec_err!(
                        "a number cast to TIMESTAMP counts seconds, and this one is past the year 9999"
                    );
                }
                micros
            }
        };
        let label = zone_of(&self.to).map(|zone| zone.to_string());
        let micros: ArrayRef = Arc::new(micros.with_timezone_opt(label));
        Ok(cast_with_options(&micros, &self.to, &options)?)
    }
}

impl ScalarUDFImpl for Conversion {
    fn name(&self) -> &str {
        "cast_time"
    }

    fn signature(&self) -> &Signature {
        static SIGNATURE: LazyLock<Signature> =
            LazyLock::new(|| Signature::any(1, Volatility::Immutable));
        &SIGNATURE
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.to.clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        map_values(&call.args[0], |values| self.convert(values))
    }
}
