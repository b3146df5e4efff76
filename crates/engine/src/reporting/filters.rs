use anyhow::{Context, Error, Result, ensure};
use arrow::datatypes::DataType;
use penstock_decode::parse_time;
use penstock_query::{Parameter, Parameters};
use penstock_timeline::{Zone, to_rfc_3339};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{Subject, identifier, list};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Filter {
    column: String,
    op: Operator,
    value: Option<Box<RawValue>>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Operator {
    #[serde(rename = "=")]
    Equal,
    #[serde(rename = "!=")]
    Unequal,
    #[serde(rename = "<")]
    Below,
    #[serde(rename = "<=")]
    AtMost,
    #[serde(rename = ">")]
    Above,
    #[serde(rename = ">=")]
    AtLeast,
    In,
    NotIn,
    Contains,
    StartsWith,
    IsNull,
    IsNotNull,
}

impl Filter {
    /// Its values are added to `values`.
    pub fn sql(&self, subject: &Subject, zone: Zone, values: &mut Parameters) -> Result<String> {
        use Operator::*;
        let (kind, column) = (subject.column(&self.column)?.data_type(), identifier(&self.column));
        let mut place = |json: &RawValue| {
            ensure!(
                !json.get().starts_with(['[', '{']),
                "the filter on {column} needs a plain value"
            );
            let value = match (kind, serde_json::from_str::<String>(json.get())) {
                (DataType::Timestamp(..), Ok(text)) => {
                    let time = parse_time(&text, zone).map_err(Error::msg)?;
                    Parameter::new(&to_rfc_3339(time), Some("TIMESTAMP"))
                }
                (_, Err(_)) if kind.is_string() => Parameter::new(&json.get(), None),
                _ => json.to_owned().into(),
            };
            let name = (values.len() + 1).to_string();
            values.insert(name.clone(), value);
            Ok(format!("${name}"))
        };
        let given = || {
            self.value.as_deref().with_context(|| format!("the filter on {column} needs a `value`"))
        };
        let mut compare =
            |operator| anyhow::Ok(format!("{column} {operator} {}", place(given()?)?));
        let condition = match self.op {
            Equal => compare("=")?,
            Unequal => compare("IS DISTINCT FROM")?,
            Below => compare("<")?,
            AtMost => compare("<=")?,
            Above => compare(">")?,
            AtLeast => compare(">=")?,
            IsNull => format!("{column} IS NULL"),
            IsNotNull => format!("{column} IS NOT NULL"),
            Contains => format!("contains({column}, {})", place(given()?)?),
            StartsWith => format!("starts_with({column}, {})", place(given()?)?),
            In | NotIn => {
                let all = serde_json::from_str::<Vec<Option<&RawValue>>>(given()?.get()).ok();
                let all = all.with_context(|| format!("the filter on {column} needs a list"))?;
                let known = all.iter().flatten().map(|it| place(it)).collect::<Result<Vec<_>>>()?;
                let mut is_in = if known.is_empty() {
                    "false".into()
                } else {
                    format!("{column} IN ({})", list(known))
                };
                if all.iter().any(Option::is_none) {
                    is_in += &format!(" OR {column} IS NULL");
                }
                if self.op == In { is_in } else { format!("({is_in}) IS NOT TRUE") }
            }
        };
        Ok(format!("({condition})"))
    }
}
