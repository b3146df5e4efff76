//! `[roles.NAME]` and `[classes.NAME]`: what callers may do, and how much of it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::num::NonZeroU16;
use std::ops::ControlFlow;

use serde::de::Error;
use serde::{Deserialize, Deserializer};
use sqlparser::ast::{Expr, Value, visit_expressions};
use sqlparser::parser::Parser;
use sqlparser::tokenizer::Token;

use crate::settings::period;
use crate::{Diagnostic, Name, SqlDialect, byte_size, has_subquery, normalize};

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Role {
    pub read: Vec<Pattern>,
    pub write: Vec<Pattern>,
    pub admin: Vec<Pattern>,
    pub filters: BTreeMap<Pattern, RowFilter>,
    pub team: Option<String>,
    pub class: Class,
    pub concurrency: Option<NonZeroU16>,
    #[serde(deserialize_with = "size")]
    pub memory: Option<usize>,
    #[serde(deserialize_with = "micros")]
    pub timeout: Option<i64>,
    #[serde(deserialize_with = "size")]
    pub max_scan: Option<usize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Class {
    #[default]
    Interactive,
    Batch,
}

impl Class {
    pub const ALL: [Class; 2] = [Class::Interactive, Class::Batch];

    pub fn name(self) -> &'static str {
        ["interactive", "batch"][self as usize]
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ClassLimits {
    pub concurrency: Option<NonZeroU16>,
    pub queue: Option<u16>,
    #[serde(deserialize_with = "size")]
    pub memory: Option<usize>,
    #[serde(deserialize_with = "micros")]
    pub timeout: Option<i64>,
    #[serde(deserialize_with = "size")]
    pub max_scan: Option<usize>,
}

fn size<'de, D: Deserializer<'de>>(input: D) -> Result<Option<usize>, D::Error> {
    byte_size(&String::deserialize(input)?).map(Some).map_err(in_one_line)
}

fn micros<'de, D: Deserializer<'de>>(input: D) -> Result<Option<i64>, D::Error> {
    period(&String::deserialize(input)?).map(|it| Some(it.nominal())).map_err(in_one_line)
}

fn in_one_line<E: Error>(error: Diagnostic) -> E {
    E::custom(
        [Some(error.message()), error.hint()].into_iter().flatten().collect::<Vec<_>>().join("; "),
    )
}

/// Relations, the most specific kind first.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(from = "String")]
pub enum Pattern {
    One(Name),
    Schema(String),
    /// Every schema but `system`.
    All,
}

impl From<String> for Pattern {
    fn from(text: String) -> Self {
        match Name::parse(&text) {
            _ if text == "*" => Pattern::All,
            Name { schema, name } if name == "*" => Pattern::Schema(schema),
            name => Pattern::One(name),
        }
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Pattern::One(name) => name.fmt(out),
            Pattern::Schema(schema) => write!(out, "{schema}.*"),
            Pattern::All => out.write_str("*"),
        }
    }
}

impl Pattern {
    /// It covers all that comes with a relation, such as its rejects.
    pub fn covers(&self, relation: &Name) -> bool {
        match self {
            Pattern::One(name) => *name == relation.defined_as(),
            Pattern::Schema(schema) => *schema == relation.schema,
            Pattern::All => !relation.is_system(),
        }
    }
}

/// A condition on the columns of one row, and on the values of a token.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct RowFilter {
    pub condition: Expr,
    pub columns: BTreeSet<String>,
    pub parameters: BTreeSet<String>,
}

impl TryFrom<String> for RowFilter {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let parsed = Parser::new(&SqlDialect).try_with_sql(&text).and_then(|mut parser| {
            let condition = parser.parse_expr()?;
            parser.expect_token(&Token::EOF).map(|_| condition)
        });
        let condition = parsed.map_err(|why| format!("`{text}` is not a condition: {why}"))?;
        if has_subquery(&condition) {
            return Err(format!("the filter `{text}` cannot hold a subquery"));
        }
        let (mut columns, mut parameters) = (BTreeSet::new(), BTreeSet::new());
        let _ = visit_expressions(&condition, |expr| {
            match expr {
                Expr::Identifier(name) => drop(columns.insert(normalize(name))),
                Expr::CompoundIdentifier(parts) => columns.extend(parts.first().map(normalize)),
                Expr::Value(it) if let Value::Placeholder(name) = &it.value => {
                    parameters.insert(name[1..].to_owned());
                }
                _ => {}
            }
            ControlFlow::<()>::Continue(())
        });
        Ok(RowFilter { condition, columns, parameters })
    }
}

impl Role {
    pub fn patterns(&self) -> impl Iterator<Item = &Pattern> {
        self.read.iter().chain(&self.write).chain(&self.admin).chain(self.filters.keys())
    }

    pub fn filter_on(&self, relation: &Name) -> Option<&RowFilter> {
        self.filters.iter().find(|(pattern, _)| pattern.covers(relation)).map(|it| it.1)
    }
}
