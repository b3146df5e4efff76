//! Column builders that can skip rows and take them back.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use arrow::array::*;
use arrow::buffer::{BooleanBuffer, NullBuffer, OffsetBuffer};
use arrow::datatypes::DataType;
use arrow::error::ArrowError;
use penstock_project::{ColumnType, Member};

use crate::fault::{Fault, Outcome};
use crate::json::{self, Keys};
use crate::value::boolean;
use crate::value::number::{self, Misfit};
use crate::value::time::TimeParser;
use crate::{Target, avro};

/// The last that rounds to a finite REAL.
const LARGEST_REAL: f64 = (f32::MAX as f64 + (1u128 << 103) as f64).next_down();

/// The columns of a row, or the fields of a struct.
pub(crate) struct Record {
    pub members: Vec<Member>,
    pub columns: Vec<Column>,
    pub keys: Keys,
}

impl Record {
    pub fn new(members: &[Member], target: &Target) -> Self {
        let columns = members.iter().map(|member| Column::new(&member.kind, target)).collect();
        Record { members: members.to_vec(), columns, keys: Keys::default() }
    }

    pub fn truncate(&mut self, rows: usize) {
        self.columns.iter_mut().filter(|column| column.len > rows).for_each(|it| it.truncate(rows));
    }
}

pub(crate) struct Column {
    pub kind: ColumnType,
    data_type: DataType,
    pub values: Values,
    pub len: usize,
    nulls: Vec<Nulls>,
}

/// A run of NULLs. Most columns have few, so runs cost less than a bit for each row.
struct Nulls {
    rows: Range<usize>,
    /// The input left the field out, so a DEFAULT applies.
    absent: bool,
}

pub(crate) enum Values {
    Boolean(Vec<bool>),
    Integer(Vec<i64>, RangeInclusive<i64>),
    Float { values: Vec<f64>, largest: f64 },
    Decimal { values: Vec<i128>, scale: u8, limit: u128 },
    Text(Strings),
    Json(Strings),
    Timestamp(Vec<i64>, Box<TimeParser>),
    Date(Vec<i32>, Box<TimeParser>),
    Array { ends: Vec<i32>, element: Box<Column> },
    Struct(Box<Record>),
}

pub(crate) struct Strings {
    /// Starts with 0, as Arrow's offsets do.
    ends: Vec<i32>,
    pub bytes: Vec<u8>,
}

impl Strings {
    fn new() -> Self {
        Strings { ends: vec![0], bytes: Vec::new() }
    }

    /// Makes a value of the bytes added since the last one.
    #[inline]
    pub fn seal(&mut self) {
        self.ends.push(self.bytes.len() as i32);
    }

    #[inline]
    pub fn push(&mut self, text: &[u8]) {
        self.bytes.extend_from_slice(text);
        self.seal();
    }

    fn resize(&mut self, rows: usize) {
        self.bytes.truncate(resize_ends(&mut self.ends, rows));
    }
}

fn resize_ends(ends: &mut Vec<i32>, rows: usize) -> usize {
    ends.resize(rows + 1, ends[ends.len() - 1]);
    ends[rows] as usize
}

/// Takes the values, leaving room for as many again.
fn take<T>(values: &mut Vec<T>) -> Vec<T> {
    std::mem::replace(values, Vec::with_capacity(values.len() + values.len() / 16 + 16))
}

fn take_ends(ends: &mut Vec<i32>) -> OffsetBuffer<i32> {
    let offsets = OffsetBuffer::new(take(ends).into());
    ends.push(0);
    offsets
}

impl Column {
    pub fn new(kind: &ColumnType, target: &Target) -> Self {
        let integer = |bits: u32| {
            Values::Integer(Vec::new(), i64::MIN >> (64 - bits)..=i64::MAX >> (64 - bits))
        };
        let times = || Box::new(TimeParser::new(target.zone, &target.options));
        let values = match kind {
            ColumnType::Boolean => Values::Boolean(Vec::new()),
            ColumnType::TinyInt => integer(8),
            ColumnType::SmallInt => integer(16),
            ColumnType::Int => integer(32),
            ColumnType::BigInt => integer(64),
            ColumnType::Real => Values::Float { values: Vec::new(), largest: LARGEST_REAL },
            ColumnType::Double => Values::Float { values: Vec::new(), largest: f64::MAX },
            &ColumnType::Decimal { precision, scale } => {
                Values::Decimal { values: Vec::new(), scale, limit: 10u128.pow(precision.into()) }
            }
            ColumnType::Text | ColumnType::Binary => Values::Text(Strings::new()),
            ColumnType::Json => Values::Json(Strings::new()),
            ColumnType::Timestamp => Values::Timestamp(Vec::new(), times()),
            ColumnType::Date => Values::Date(Vec::new(), times()),
            ColumnType::Array(element) => {
                Values::Array { ends: vec![0], element: Box::new(Column::new(element, target)) }
            }
            ColumnType::Struct(members) => Values::Struct(Box::new(Record::new(members, target))),
        };
        Column {
            kind: kind.clone(),
            data_type: kind.arrow(target.zone),
            values,
            len: 0,
            nulls: Vec::new(),
        }
    }

    /// Makes `row` the row that the next value belongs to, and counts that value. Rows skipped
    /// are absent; a value already there, from a repeated field, is dropped.
    #[inline(always)]
    pub fn start(&mut self, row: usize) {
        if self.len != row {
            self.resize(row);
        }
        self.len += 1;
    }

    pub fn set_null(&mut self, row: usize) {
        self.resize(row);
        self.pad(row + 1, false);
    }

    fn resize(&mut self, rows: usize) {
        if self.len > rows {
            self.truncate(rows);
        } else if self.len < rows {
            self.pad(rows, true);
        }
    }

    fn pad(&mut self, rows: usize, absent: bool) {
        match self.nulls.last_mut() {
            Some(run) if run.rows.end == self.len && run.absent == absent => run.rows.end = rows,
            _ => self.nulls.push(Nulls { rows: self.len..rows, absent }),
        }
        self.resize_values(rows);
    }

    pub fn truncate(&mut self, rows: usize) {
        while self.nulls.pop_if(|run| run.rows.start >= rows).is_some() {}
        if let Some(run) = self.nulls.last_mut() {
            run.rows.end = run.rows.end.min(rows);
        }
        self.resize_values(rows);
    }

    fn resize_values(&mut self, rows: usize) {
        match &mut self.values {
            Values::Boolean(values) => values.resize(rows, false),
            Values::Integer(values, _) | Values::Timestamp(values, _) => values.resize(rows, 0),
            Values::Float { values, .. } => values.resize(rows, 0.0),
            Values::Decimal { values, .. } => values.resize(rows, 0),
            Values::Text(strings) | Values::Json(strings) => strings.resize(rows),
            Values::Date(values, _) => values.resize(rows, 0),
            Values::Array { ends, element } => element.resize(resize_ends(ends, rows)),
            Values::Struct(record) => record.truncate(rows),
        }
        self.len = rows;
    }

    pub fn is_text(&self) -> bool {
        matches!(self.values, Values::Text(_))
    }

    /// Sets `row` from a value's text. Undeclared fields of a nested value are added to `extra`.
    #[inline(always)]
    pub fn set_text(&mut self, row: usize, text: &[u8], extra: &mut Vec<u8>) -> Outcome {
        match &mut self.values {
            Values::Text(strings) if self.len == row => {
                strings.push(text);
                self.len += 1;
                Ok(())
            }
            Values::Json(_) | Values::Array { .. } | Values::Struct(_) => {
                json::set_from_text(self, row, text, extra)
            }
            _ => {
                self.start(row);
                self.push_scalar(text)
            }
        }
    }

    /// Adds the value for the row that [`Column::start`] named.
    #[inline]
    pub fn push_scalar(&mut self, text: &[u8]) -> Outcome {
        let kind = &self.kind;
        let misfit = |misfit| number_fault(text, misfit, kind);
        let problem = |problem| Fault::value(text, problem);
        let trimmed = text.trim_ascii();
        match &mut self.values {
            Values::Text(strings) => strings.push(text),
            Values::Integer(values, range) => match number::integer(trimmed).map_err(misfit)? {
                value if range.contains(&value) => values.push(value),
                _ => return Err(misfit(Misfit::TooLarge)),
            },
            Values::Float { values, largest } => match number::float(trimmed).map_err(misfit)? {
                value if value.is_finite() && value.abs() > *largest => {
                    return Err(misfit(Misfit::TooLarge));
                }
                value => values.push(value),
            },
            Values::Decimal { values, scale, limit } => {
                match number::exact(trimmed, *scale).map_err(misfit)? {
                    value if value.unsigned_abs() < *limit => values.push(value),
                    _ => return Err(misfit(Misfit::TooLarge)),
                }
            }
            Values::Boolean(values) => {
                values.push(boolean(trimmed).ok_or_else(|| problem("is not true or false"))?);
            }
            Values::Timestamp(values, parser) => {
                values.push(parser.instant(trimmed).map_err(problem)?)
            }
            Values::Date(values, parser) => values.push(parser.date(trimmed).map_err(problem)?),
            Values::Json(_) | Values::Array { .. } | Values::Struct(_) => {
                return Err(Fault::value(text, format_args!("does not fit {kind}")));
            }
        }
        Ok(())
    }

    /// Which of the first `rows` rows the input left out, if any.
    pub fn absent(&mut self, rows: usize) -> Option<BooleanBuffer> {
        self.resize(rows);
        self.mask(|run| run.absent).map(|present| !&present)
    }

    /// A bit for each row, cleared in the chosen runs of NULLs.
    fn mask(&self, chosen: impl Fn(&Nulls) -> bool) -> Option<BooleanBuffer> {
        let mut runs = self.nulls.iter().filter(|run| chosen(run)).peekable();
        runs.peek()?;
        let mut bits = BooleanBufferBuilder::new(self.len);
        for run in runs {
            bits.append_n(run.rows.start - bits.len(), true);
            bits.append_n(run.rows.len(), false);
        }
        bits.append_n(self.len - bits.len(), true);
        Some(bits.finish())
    }

    /// The first `rows` rows. The column is then empty.
    pub fn finish(&mut self, rows: usize) -> Result<ArrayRef, ArrowError> {
        self.resize(rows);
        let nulls = self.mask(|_| true).map(NullBuffer::new);
        self.nulls.clear();
        self.len = 0;
        let data_type = self.data_type.clone();
        Ok(match (&mut self.values, &data_type) {
            (Values::Boolean(values), _) => Arc::new(BooleanArray::new(take(values).into(), nulls)),
            (Values::Integer(values, _), _) => {
                arrow::compute::cast(&Int64Array::new(take(values).into(), nulls), &data_type)?
            }
            (Values::Float { values, .. }, _) => {
                arrow::compute::cast(&Float64Array::new(take(values).into(), nulls), &data_type)?
            }
            (Values::Decimal { values, .. }, _) => {
                Arc::new(Decimal128Array::new(take(values).into(), nulls).with_data_type(data_type))
            }
            (Values::Text(Strings { ends, bytes }), DataType::Binary) => {
                let values = BinaryArray::try_new(take_ends(ends), take(bytes).into(), nulls)?;
                Arc::new(
                    match values
                        .iter()
                        .flatten()
                        .any(|it| it.starts_with(avro::HEX_MARK.as_bytes()))
                    {
                        true => values.iter().map(|it| it.map(avro::unhex)).collect(),
                        false => values,
                    },
                )
            }
            (Values::Text(Strings { ends, bytes }) | Values::Json(Strings { ends, bytes }), _) => {
                Arc::new(StringArray::try_new(take_ends(ends), take(bytes).into(), nulls)?)
            }
            (Values::Timestamp(values, _), _) => Arc::new(
                TimestampMicrosecondArray::new(take(values).into(), nulls)
                    .with_data_type(data_type),
            ),
            (Values::Date(values, _), _) => Arc::new(Date32Array::new(take(values).into(), nulls)),
            (Values::Array { ends, element }, DataType::List(field)) => {
                let elements = element.finish(ends[rows] as usize)?;
                Arc::new(ListArray::try_new(field.clone(), take_ends(ends), elements, nulls)?)
            }
            (Values::Struct(record), DataType::Struct(fields)) => {
                let columns = record.columns.iter_mut().map(|column| column.finish(rows));
                Arc::new(StructArray::try_new(
                    fields.clone(),
                    columns.collect::<Result<_, _>>()?,
                    nulls,
                )?)
            }
            (Values::Array { .. } | Values::Struct(_), _) => unreachable!("made from one type"),
        })
    }
}

#[cold]
fn number_fault(text: &[u8], misfit: Misfit, kind: &ColumnType) -> Fault {
    let has_comma = text.contains(&b',') && text.iter().all(|it| b"0123456789,.- ".contains(it));
    let problem = match (misfit, kind) {
        (Misfit::NotANumber, _) if has_comma => "is not a plain number: write no thousands \
            separators, and for a decimal comma in CSV set `decimal_mark`"
            .into(),
        (Misfit::NotANumber, _) => "is not a number".into(),
        (Misfit::TooPrecise, ColumnType::Decimal { .. }) => {
            format!("has more decimal places than {kind}")
        }
        (Misfit::TooPrecise, _) => "is not a whole number".into(),
        (Misfit::TooLarge, _) => format!("is out of range for {kind}"),
    };
    Fault::value(text, problem)
}
