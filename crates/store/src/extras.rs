//! Counts the undeclared fields in `_extra`. Each file carries its own counts, so a table's are
//! right after any expiry, compaction or replacement, and cost no scan.

use std::collections::BTreeMap;
use std::fmt;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{DataType, Fields};
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Serialize};

const COLUMN: &str = "_extra";
/// Input that uses ids as names must not grow the Delta log without end.
const MOST_FIELDS: usize = 100;
const LONGEST_NAME: usize = 128;

/// How many values each field has. One within a declared STRUCT is named `column.field`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Extras(pub BTreeMap<String, u64>);

impl Extras {
    /// Stands for the fields past the limits, and those that cannot be told.
    pub const OTHERS: &str = "*";

    pub fn of<'a>(batches: impl IntoIterator<Item = &'a RecordBatch>) -> Self {
        let mut tally = Tally::default();
        for batch in batches {
            let column = batch.column_by_name(COLUMN).and_then(|it| it.as_string_opt::<i32>());
            let Some(column) = column.filter(|it| !it.value_data().is_empty()) else { continue };
            for text in column.iter().flatten() {
                tally.path.clear();
                let object = Within(&mut tally, batch.schema_ref().fields());
                if object.deserialize(&mut serde_json::Deserializer::from_str(text)).is_err() {
                    tally.path = Extras::OTHERS.into();
                    tally.count();
                }
            }
        }
        Extras(tally.counts.into_iter().collect())
    }

    pub fn add(&mut self, other: &Extras) {
        for (name, count) in &other.0 {
            *self.0.entry(name.clone()).or_default() += count;
        }
    }
}

#[derive(Default)]
struct Tally {
    counts: Vec<(String, u64)>,
    /// Fields mostly come in the order they last did.
    next: usize,
    path: String,
}

impl Tally {
    fn count(&mut self) {
        let find = |name: &str| {
            let mut order = (self.next..self.counts.len()).chain(0..self.next);
            order.find(|at| self.counts[*at].0 == name)
        };
        let has_room = self.counts.len() < MOST_FIELDS && self.path.len() <= LONGEST_NAME;
        let name = if has_room { &self.path } else { Extras::OTHERS };
        let at = find(&self.path).or_else(|| find(name)).unwrap_or(self.counts.len());
        if at == self.counts.len() {
            self.counts.push((name.into(), 0));
        }
        self.counts[at].1 += 1;
        self.next = at + 1;
    }
}

/// What is left over of an object with these declared fields, or of an array of such objects.
struct Within<'a>(&'a mut Tally, &'a Fields);

/// Adds a key to the path.
struct Key<'a>(&'a mut String);

fn nested(data_type: &DataType) -> Option<&Fields> {
    match data_type {
        DataType::Struct(fields) => Some(fields),
        DataType::List(element) => nested(element.data_type()),
        _ => None,
    }
}

impl<'de> DeserializeSeed<'de> for Within<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Within<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("an object or an array")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<(), A::Error> {
        while elements.next_element_seed(Within(self.0, self.1))?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        let Within(tally, fields) = self;
        let start = tally.path.len();
        while object.next_key_seed(Key(&mut tally.path))?.is_some() {
            let key = &tally.path[start..];
            let within = fields.iter().find_map(|field| {
                nested(field.data_type()).filter(|_| field.name().eq_ignore_ascii_case(key))
            });
            match within {
                Some(fields) => {
                    tally.path.push('.');
                    object.next_value_seed(Within(tally, fields))?;
                }
                None => {
                    tally.count();
                    object.next_value::<IgnoredAny>()?;
                }
            }
            tally.path.truncate(start);
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Key<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        input.deserialize_str(self)
    }
}

impl Visitor<'_> for Key<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a key")
    }

    fn visit_str<E>(self, key: &str) -> Result<(), E> {
        self.0.push_str(key);
        Ok(())
    }
}
