//! Functions that read from JSON text. Each takes the text and then a path of keys and indexes, and
//! gives NULL where the text is no JSON, or has nothing of the right kind at that path.

mod operators;
mod path;

use std::borrow::Cow;
use std::sync::Arc;

use arrow::array::{
    ArrayRef, AsArray, BooleanArray, Float64Array, Int64Array, ListBuilder, StringArray,
    StringBuilder, StringViewArray, UInt64Array,
};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion::common::{Result, ScalarValue, plan_err};
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature, Volatility,
};

use path::Steps;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Reading {
    /// As JSON text, with `null` as NULL.
    Value,
    Json,
    Text,
    String,
    Integer,
    Float,
    Boolean,
    Contains,
    Length,
    Elements,
    Keys,
}

const NAMES: [(Reading, &[&str]); 11] = [
    (Reading::Value, &["json_get"]),
    (Reading::Json, &["json_get_json"]),
    (Reading::Text, &["json_as_text"]),
    (Reading::String, &["json_get_str"]),
    (Reading::Integer, &["json_get_int"]),
    (Reading::Float, &["json_get_float"]),
    (Reading::Boolean, &["json_get_bool"]),
    (Reading::Contains, &["json_contains"]),
    (Reading::Length, &["json_length", "json_len"]),
    (Reading::Elements, &["json_get_array"]),
    (Reading::Keys, &["json_object_keys", "json_keys"]),
];

pub(super) fn register(registry: &mut SessionState) -> Result<()> {
    for (reading, _) in NAMES {
        registry.register_udf(reading.function())?;
    }
    registry.register_function_rewrite(Arc::new(operators::Operators))?;
    registry.register_expr_planner(Arc::new(operators::Operators))
}

impl Reading {
    fn function(self) -> Arc<ScalarUDF> {
        let names = NAMES.iter().filter(|it| it.0 == self).flat_map(|it| it.1);
        Arc::new(ScalarUDF::from(Reader {
            reading: self,
            names: names.map(|name| name.to_string()).collect(),
            signature: Signature::user_defined(Volatility::Immutable),
        }))
    }

    /// `found` has, for each row, the JSON text at the path.
    fn read<'a>(self, found: impl Iterator<Item = Option<&'a str>>) -> ArrayRef {
        fn each<'a, T, A: FromIterator<Option<T>>>(
            found: impl Iterator<Item = Option<&'a str>>,
            read: impl Fn(&'a str) -> Option<T>,
        ) -> Arc<A> {
            Arc::new(found.map(|json| read(json?)).collect())
        }
        match self {
            Reading::Value => each::<_, StringViewArray>(found, |it| (it != "null").then_some(it)),
            Reading::Json => each::<_, StringArray>(found, Some),
            Reading::Text => each::<_, StringArray>(found, text),
            Reading::String => each::<_, StringArray>(found, string),
            Reading::Integer => each::<_, Int64Array>(found, integer),
            Reading::Float => each::<_, Float64Array>(found, |it| text(it)?.parse::<f64>().ok()),
            Reading::Boolean => each::<_, BooleanArray>(found, |it| text(it)?.parse::<bool>().ok()),
            Reading::Contains => {
                Arc::new(found.map(|it| Some(it.is_some())).collect::<BooleanArray>())
            }
            Reading::Length => each::<_, UInt64Array>(found, |it| {
                let elements = path::elements(it).map(|all| all.len());
                Some(elements.or_else(|| Some(path::keys(it)?.len()))? as u64)
            }),
            Reading::Elements => lists(found.map(|it| path::elements(it?))),
            Reading::Keys => lists(found.map(|it| path::keys(it?))),
        }
    }
}

fn string(json: &str) -> Option<Cow<'_, str>> {
    let inner = json.strip_prefix('"')?.strip_suffix('"')?;
    if inner.contains('\\') { serde_json::from_str(json).ok() } else { Some(inner.into()) }
}

/// A string without its quotes, and any other value as it is written.
fn text(json: &str) -> Option<Cow<'_, str>> {
    if json.starts_with('"') { string(json) } else { (json != "null").then_some(json.into()) }
}

/// `2e3` and `1.0` are integers too. Nothing is rounded.
fn integer(json: &str) -> Option<i64> {
    const RANGE: std::ops::Range<f64> = i64::MIN as f64..-(i64::MIN as f64);
    if json.starts_with('"') || !json.contains(['.', 'e', 'E']) {
        return text(json)?.parse().ok();
    }
    let number = json.parse::<f64>().ok()?;
    (number.fract() == 0.0 && RANGE.contains(&number)).then_some(number as i64)
}

fn lists<T: AsRef<str>>(rows: impl Iterator<Item = Option<Vec<T>>>) -> ArrayRef {
    let mut lists = ListBuilder::new(StringBuilder::new());
    rows.for_each(|row| lists.append_option(row.map(|items| items.into_iter().map(Some))));
    Arc::new(lists.finish())
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Reader {
    reading: Reading,
    names: Vec<String>,
    signature: Signature,
}

impl ScalarUDFImpl for Reader {
    fn name(&self) -> &str {
        &self.names[0]
    }

    fn aliases(&self) -> &[String] {
        &self.names[1..]
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, types: &[DataType]) -> Result<Vec<DataType>> {
        match types {
            [json, steps @ ..] if path::is_text(json) && steps.iter().all(path::is_step) => {
                Ok(types.to_vec())
            }
            _ => plan_err!("{}() takes JSON text, and then keys and indexes", self.name()),
        }
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.reading.read(std::iter::empty()).data_type().clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let is_constant = call.args.iter().all(|it| matches!(it, ColumnarValue::Scalar(_)));
        let rows = if is_constant { 1 } else { call.number_rows };
        let documents = cast(&call.args[0].to_array(rows)?, &DataType::Utf8View)?;
        let path = call.args[1..].iter().map(Steps::new).collect::<Result<Vec<_>>>()?;
        let found = documents.as_string_view().iter().enumerate();
        let values = self.reading.read(found.map(|(row, json)| path::find(json?, &path, row)));
        Ok(if is_constant {
            ScalarValue::try_from_array(&values, 0)?.into()
        } else {
            values.into()
        })
    }
}
