//! What a sample's values have in common, and the narrowest type that keeps them all.

use hashbrown::HashMap;
use penstock_project::{ColumnType, Member, hidden};

use crate::fault::Outcome;
use crate::json::Cursor;
use crate::value::time::TimeParser;
use crate::value::{is_null_word, number};

/// Past this many names an object is a map, not a record. At the top, the rest go to `_extra`.
const MAX_STRUCT_FIELDS: usize = 64;
const MAX_COLUMNS: usize = 1000;
const MAX_NESTING: usize = 6;
/// A DOUBLE keeps any number of this many digits, and is written with at most two more.
const DOUBLE_DIGITS: usize = 15;

/// The kinds of value seen in one place.
#[derive(Default)]
pub(super) struct Shape {
    text: bool,
    boolean: bool,
    date: bool,
    timestamp: bool,
    numbers: Option<Numbers>,
    object: Option<Object>,
    elements: Option<Box<Shape>>,
    /// CSV only: `""` beside unquoted values was meant as an empty string.
    quoted_empty: bool,
    unquoted: bool,
}

#[derive(Default)]
struct Numbers {
    whole_digits: usize,
    fraction_digits: usize,
    most_digits: usize,
    longest_integer: usize,
    exponent: bool,
    beyond_bigint: bool,
    not_epoch: bool,
    point: bool,
    /// Has a comma that can only be a decimal mark, or one that might also group thousands.
    decimal_comma: bool,
    comma: bool,
}

#[derive(Default)]
pub(super) struct Object {
    fields: Vec<(String, Shape)>,
    /// By lower-case name, as unquoted columns match in any case.
    positions: HashMap<String, usize>,
    surplus: Box<Shape>,
    objects: usize,
    values: usize,
}

pub(crate) fn is_reserved(name: &str) -> bool {
    let name = name.to_lowercase();
    name.is_empty() || hidden::ALL.contains(&name.as_str()) || name == hidden::OPERATION
}

impl Object {
    pub fn field(&mut self, name: &str) -> &mut Shape {
        let known = self.positions.get(name).or_else(|| self.positions.get(&name.to_lowercase()));
        match known.copied() {
            Some(at) => &mut self.fields[at].1,
            None if self.fields.len() >= MAX_COLUMNS || is_reserved(name) => &mut self.surplus,
            None => {
                self.positions.insert(name.to_lowercase(), self.fields.len());
                &mut self.fields.push_mut((name.into(), Shape::default())).1
            }
        }
    }

    pub fn see_json(&mut self, cursor: &mut Cursor, times: &mut TimeParser) -> Outcome {
        self.objects += 1;
        let mut more = cursor.open(b'}');
        while more {
            let name = cursor.key()?;
            cursor.skip_space();
            self.values += 1;
            self.field(&String::from_utf8_lossy(&name)).see_json(cursor, times)?;
            more = cursor.separator(b'}')?;
        }
        Ok(())
    }

    pub fn has_decimal_commas(&self) -> bool {
        let mut numbers =
            self.fields.iter().filter(|it| !it.1.text).filter_map(|it| it.1.numbers.as_ref());
        numbers.clone().any(|it| it.decimal_comma) && !numbers.any(|it| it.point)
    }

    pub fn members(&self, decimal_comma: bool) -> Vec<Member> {
        self.members_at(0, decimal_comma)
    }

    fn members_at(&self, depth: usize, decimal_comma: bool) -> Vec<Member> {
        let member = |(name, shape): &(String, Shape)| {
            Member::for_field(name, shape.kind(name, depth, decimal_comma))
        };
        self.fields.iter().map(member).collect()
    }

    /// Many names, of which each object has few: the names are data.
    fn sprawls(&self) -> bool {
        let names = self.fields.len();
        let sparse = names > 16 && self.values * 5 < names * self.objects;
        names == 0 || names > MAX_STRUCT_FIELDS || sparse
    }
}

impl Shape {
    fn see_json(&mut self, cursor: &mut Cursor, times: &mut TimeParser) -> Outcome {
        match cursor.peek() {
            b'{' => self.object.get_or_insert_default().see_json(cursor, times)?,
            b'[' => {
                let elements = self.elements.get_or_insert_default();
                let mut more = cursor.open(b']');
                while more {
                    elements.see_json(cursor, times)?;
                    more = cursor.separator(b']')?;
                }
            }
            b'"' => self.see_string(&cursor.string()?, times),
            _ => match cursor.skip_value()? {
                b"null" => {}
                b"true" | b"false" => self.boolean = true,
                number => self.text |= !self.see_number(number),
            },
        }
        Ok(())
    }

    pub fn see_cell(&mut self, text: &[u8], quoted: bool, times: &mut TimeParser) {
        let text = text.trim_ascii();
        self.quoted_empty |= text.is_empty();
        self.unquoted |= !quoted;
        if text.eq_ignore_ascii_case(b"true") || text.eq_ignore_ascii_case(b"false") {
            self.boolean = true;
        } else if !self.text && !is_null_word(text) && !self.see_number(text) {
            self.see_string(text, times);
        }
    }

    fn see_string(&mut self, text: &[u8], times: &mut TimeParser) {
        let is_time = !self.text && number::float(text).is_err() && times.instant(text).is_ok();
        match is_time {
            true if text.contains(&b':') || text.contains(&b'T') => self.timestamp = true,
            true => self.date = true,
            false => self.text = true,
        }
    }

    /// Says whether `text` is a number. `007` and `+44` are codes, which a number would spoil.
    fn see_number(&mut self, text: &[u8]) -> bool {
        let (whole, rest) = number::digits(text.strip_prefix(b"-").unwrap_or(text));
        let (mark, fraction, rest) = match rest {
            [mark @ (b'.' | b','), rest @ ..] => {
                (*mark, number::digits(rest).0, number::digits(rest).1)
            }
            _ => (0, &[][..], rest),
        };
        let exponent = !rest.is_empty();
        let is_number = match whole {
            [b'0', _, ..] => false,
            _ if exponent => number::float(text).is_ok_and(f64::is_finite),
            _ => !fraction.is_empty() || !whole.is_empty() && mark == 0,
        };
        if is_number {
            let seen = self.numbers.get_or_insert_default();
            let digits = whole.iter().chain(fraction).skip_while(|&&digit| digit == b'0').count();
            let is_integer = mark == 0 && !exponent;
            seen.whole_digits = seen.whole_digits.max(whole.len());
            seen.fraction_digits = seen.fraction_digits.max(fraction.len());
            seen.most_digits = seen.most_digits.max(digits);
            seen.longest_integer = seen.longest_integer.max(if is_integer { digits } else { 0 });
            seen.exponent |= exponent;
            seen.beyond_bigint |= is_integer && number::integer(text).is_err();
            // From 2001 to 2033, in seconds, milli-, micro- or nanoseconds.
            seen.not_epoch |=
                !matches!(whole.len(), 10 | 13 | 16 | 19) || text[0] != b'1' || exponent;
            seen.point |= mark == b'.';
            seen.comma |= mark == b',';
            seen.decimal_comma |=
                mark == b',' && (fraction.len() != 3 || whole.len() > 3 || whole == b"0");
        }
        is_number
    }

    fn kind(&self, name: &str, depth: usize, decimal_comma: bool) -> ColumnType {
        let time = self.date || self.timestamp;
        let scalars = [self.text, self.boolean, time, self.numbers.is_some()];
        let scalars = scalars.iter().filter(|seen| **seen).count();
        let nests = scalars == 0 && depth < MAX_NESTING;
        match (&self.object, &self.elements, &self.numbers) {
            (Some(object), None, _) if nests && !object.sprawls() => {
                ColumnType::Struct(object.members_at(depth + 1, decimal_comma))
            }
            (None, Some(elements), _) if nests => {
                match elements.kind(name, depth + 1, decimal_comma) {
                    ColumnType::Json => ColumnType::Json,
                    element => ColumnType::Array(Box::new(element)),
                }
            }
            (Some(_), ..) | (_, Some(_), _) => ColumnType::Json,
            _ if self.text || scalars != 1 || self.quoted_empty && self.unquoted => {
                ColumnType::Text
            }
            (.., Some(numbers)) => numbers.kind(name, decimal_comma),
            _ if self.timestamp => ColumnType::Timestamp,
            _ if self.date => ColumnType::Date,
            _ => ColumnType::Boolean,
        }
    }
}

impl Numbers {
    fn kind(&self, name: &str, decimal_comma: bool) -> ColumnType {
        let lower = name.to_lowercase();
        let names_a_time = super::TIME_NAMES.contains(&lower.as_str())
            || ["_at", "_ts", "time", "timestamp"].iter().any(|end| lower.ends_with(end))
            || name.ends_with("At");
        let fits_double =
            self.longest_integer <= DOUBLE_DIGITS && self.most_digits <= DOUBLE_DIGITS + 2;
        match self.fraction_digits {
            _ if self.comma && !decimal_comma => ColumnType::Text,
            _ if names_a_time && !self.not_epoch && !self.comma => ColumnType::Timestamp,
            0 if !self.exponent && !self.beyond_bigint => ColumnType::BigInt,
            _ if fits_double => ColumnType::Double,
            scale if !self.exponent && self.whole_digits + scale <= 38 => {
                ColumnType::Decimal { precision: 38, scale: scale as u8 }
            }
            _ => ColumnType::Text,
        }
    }
}
