//! The values that Arrow's own writers would change.

use std::io::Write;
use std::sync::Arc;

use arrow::array::{Array, AsArray, Int64Array};
use arrow::compute::{cast, min};
use arrow::datatypes::{DataType, FieldRef, Float64Type, Int64Type, TimeUnit};
use arrow::error::ArrowError;
use arrow::json::writer::{Encoder, EncoderFactory, EncoderOptions, NullableEncoder};
use arrow::util::display::{ArrayFormatter, FormatOptions};
use penstock_timeline::{DAY, MINUTE, Zone};
use serde::de::IgnoredAny;

/// Marks a text column that holds JSON, as Arrow's extension type does.
pub const JSON_MARK: (&str, &str) = ("ARROW:extension:name", "arrow.json");
/// By 1973, every zone's offset was whole minutes.
const LAST_ODD_OFFSET: i64 = 3 * 366 * DAY;

pub(crate) fn options() -> EncoderOptions {
    EncoderOptions::default().with_explicit_nulls(true).with_encoder_factory(Values::shown())
}

#[derive(Debug)]
pub(crate) struct Values {
    /// The rows are to be read again.
    pub is_exact: bool,
}

impl Values {
    pub fn shown() -> Arc<Self> {
        Arc::new(Values { is_exact: false })
    }
}

/// RFC 3339 has no seconds in an offset, so an instant whose offset has some is written in UTC.
pub(crate) struct EarlyTimes<'a> {
    local: ArrayFormatter<'a>,
    instants: Int64Array,
    zone: Zone,
}

impl<'a> EarlyTimes<'a> {
    pub fn of(array: &'a dyn Array) -> Option<Self> {
        let DataType::Timestamp(_, Some(label)) = array.data_type() else { return None };
        let zone = label.parse().ok().filter(|zone| matches!(zone, Zone::Named(_)))?;
        let micros =
            cast(array, &DataType::Timestamp(TimeUnit::Microsecond, Some(label.clone()))).ok()?;
        let instants = cast(&micros, &DataType::Int64).ok()?.as_primitive::<Int64Type>().clone();
        let local = ArrayFormatter::try_new(array, &FormatOptions::default()).ok()?;
        (min(&instants)? < LAST_ODD_OFFSET).then_some(EarlyTimes { local, instants, zone })
    }

    pub fn text(&self, row: usize) -> String {
        let odd = Some(self.instants.value(row)).filter(|it| self.zone.offset(*it) % MINUTE != 0);
        odd.and_then(penstock_timeline::to_rfc_3339)
            .unwrap_or_else(|| self.local.value(row).to_string())
    }
}

struct Writing<F>(F);

impl<F: FnMut(usize, &mut Vec<u8>) -> std::io::Result<()>> Encoder for Writing<F> {
    fn encode(&mut self, row: usize, out: &mut Vec<u8>) {
        self.0(row, out).expect("writing to memory");
    }
}

impl EncoderFactory for Values {
    fn make_default_encoder<'a>(
        &self,
        field: &'a FieldRef,
        array: &'a dyn Array,
        _: &'a EncoderOptions,
    ) -> Result<Option<NullableEncoder<'a>>, ArrowError> {
        let is_json = field.metadata().get(JSON_MARK.0).is_some_and(|it| it == JSON_MARK.1);
        let encoder: Box<dyn Encoder> = if let Some(times) = EarlyTimes::of(array) {
            Box::new(Writing(move |row, out: &mut Vec<u8>| write!(out, "\"{}\"", times.text(row))))
        } else if let Some(texts) =
            array.as_string_opt::<i32>().filter(|_| self.is_exact && is_json)
        {
            Box::new(Writing(|row, out: &mut Vec<u8>| document(texts.value(row), out)))
        } else if self.is_exact && array.data_type().is_floating() {
            let floats = cast(array, &DataType::Float64)?.as_primitive::<Float64Type>().clone();
            if floats.values().iter().all(|value| value.is_finite()) {
                return Ok(None);
            }
            Box::new(Writing(move |row, out: &mut Vec<u8>| float(floats.value(row), out)))
        } else {
            return Ok(None);
        };
        Ok(Some(NullableEncoder::new(encoder, array.nulls().cloned())))
    }
}

fn document(text: &str, out: &mut Vec<u8>) -> std::io::Result<()> {
    match serde_json::from_str::<IgnoredAny>(text) {
        Ok(_) => out.write_all(text.replace(['\n', '\r'], " ").as_bytes()),
        Err(_) => Ok(serde_json::to_writer(out, text)?),
    }
}

fn float(value: f64, out: &mut Vec<u8>) -> std::io::Result<()> {
    match value {
        f64::INFINITY => write!(out, "\"Infinity\""),
        f64::NEG_INFINITY => write!(out, "\"-Infinity\""),
        _ if value.is_nan() => write!(out, "\"NaN\""),
        _ => write!(out, "{value:?}"),
    }
}
