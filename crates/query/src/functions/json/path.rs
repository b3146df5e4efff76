//! Finds a value in JSON text without parsing what comes after it.

use arrow::array::{Array, AsArray, Int64Array, ListArray, StringViewArray};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::logical_expr::ColumnarValue;
use jiter::{Jiter, Peek};

pub fn is_text(data_type: &DataType) -> bool {
    match data_type {
        DataType::Dictionary(_, values) => is_text(values),
        other => other.is_string() || other.is_null(),
    }
}

pub fn is_step(data_type: &DataType) -> bool {
    let is_one = |it: &DataType| is_text(it) || it.is_integer();
    is_one(data_type) || matches!(data_type, DataType::List(item) if is_one(item.data_type()))
}

/// One argument of a path.
pub struct Steps {
    values: Values,
    is_constant: bool,
}

enum Values {
    Keys(StringViewArray),
    Indexes(Int64Array),
    /// Several steps, each a key or an index by what it meets.
    Lists(ListArray),
}

impl Steps {
    pub fn new(argument: &ColumnarValue) -> Result<Steps> {
        let (given, is_constant) = match argument {
            ColumnarValue::Array(values) => (values.clone(), false),
            ColumnarValue::Scalar(value) => (value.to_array()?, true),
        };
        let values = match given.data_type() {
            DataType::List(_) => {
                let lists = cast(&given, &DataType::new_list(DataType::Utf8View, true))?;
                Values::Lists(lists.as_list().clone())
            }
            kind if kind.is_integer() => {
                Values::Indexes(cast(&given, &DataType::Int64)?.as_primitive().clone())
            }
            _ => Values::Keys(cast(&given, &DataType::Utf8View)?.as_string_view().clone()),
        };
        Ok(Steps { values, is_constant })
    }

    fn follow<'a>(&self, json: &'a str, row: usize) -> Option<&'a str> {
        let row = if self.is_constant { 0 } else { row };
        match &self.values {
            Values::Keys(keys) if keys.is_valid(row) => member(json, keys.value(row)),
            Values::Indexes(all) if all.is_valid(row) => element(json, all.value(row)),
            Values::Lists(lists) if lists.is_valid(row) => {
                lists.value(row).as_string_view().iter().try_fold(json, |json, step| {
                    member(json, step?).or_else(|| element(json, step?.parse().ok()?))
                })
            }
            _ => None,
        }
    }
}

pub fn find<'a>(json: &'a str, path: &[Steps], row: usize) -> Option<&'a str> {
    let rest = path.iter().try_fold(json, |json, steps| steps.follow(json, row))?;
    let mut parser = Jiter::new(rest.as_bytes());
    let first = parser.peek().ok()?;
    take(rest, &mut parser, first)
}

fn take<'a>(json: &'a str, parser: &mut Jiter, first: Peek) -> Option<&'a str> {
    let start = parser.current_index();
    parser.known_skip(first).ok()?;
    json.get(start..parser.current_index())
}

/// The text from the member's value on.
fn member<'a>(json: &'a str, wanted: &str) -> Option<&'a str> {
    let mut parser = Jiter::new(json.as_bytes());
    let mut is_found = parser.next_object().ok()?? == wanted;
    while !is_found {
        parser.next_skip().ok()?;
        is_found = parser.next_key().ok()?? == wanted;
    }
    json.get(parser.current_index()..)
}

/// A negative index counts from the end.
fn element(json: &str, index: i64) -> Option<&str> {
    let Ok(index) = usize::try_from(index) else {
        let from_end = usize::try_from(-(index + 1)).ok()?;
        return elements(json)?.into_iter().nth_back(from_end);
    };
    let mut parser = Jiter::new(json.as_bytes());
    let mut first = parser.next_array().ok()??;
    for _ in 0..index {
        parser.known_skip(first).ok()?;
        first = parser.array_step().ok()??;
    }
    json.get(parser.current_index()..)
}

pub fn elements(json: &str) -> Option<Vec<&str>> {
    let mut parser = Jiter::new(json.as_bytes());
    let (mut all, mut next) = (Vec::new(), parser.next_array().ok()?);
    while let Some(first) = next {
        all.push(take(json, &mut parser, first)?);
        next = parser.array_step().ok()?;
    }
    Some(all)
}

pub fn keys(json: &str) -> Option<Vec<String>> {
    let mut parser = Jiter::new(json.as_bytes());
    let (mut all, mut next) = (Vec::new(), parser.next_object().ok()?.map(String::from));
    while let Some(key) = next {
        all.push(key);
        parser.next_skip().ok()?;
        next = parser.next_key().ok()?.map(String::from);
    }
    Some(all)
}
