use std::fmt;

use sqlparser::ast::{Ident, ObjectName};
use sqlparser::keywords::{RESERVED_FOR_COLUMN_ALIAS, RESERVED_FOR_IDENTIFIER};
use sqlparser::tokenizer::Token;

const DEFAULT_SCHEMA: &str = "public";

/// The name of a table or view.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Name {
    pub schema: String,
    pub name: String,
}

impl Name {
    pub const RESERVED_SUFFIXES: [&str; 4] = ["_live", "_rejected", "_changes", "_history"];

    pub fn new(schema: Option<&str>, name: &str) -> Self {
        Self { schema: schema.unwrap_or(DEFAULT_SCHEMA).into(), name: name.into() }
    }

    /// Reads a name as a command line gives it: `auctions` or `ads.auctions`.
    pub fn parse(text: &str) -> Self {
        let text = text.to_lowercase();
        match text.split_once('.') {
            Some((schema, name)) => Name::new(Some(schema), name),
            None => Name::new(None, &text),
        }
    }

    pub fn from_sql(name: &ObjectName) -> Option<Self> {
        let parts: Option<Vec<String>> =
            name.0.iter().map(|part| part.as_ident().map(normalize)).collect();
        match parts?.as_slice() {
            [name] => Some(Name::new(None, name)),
            [schema, name] | [_, schema, name] => Some(Name::new(Some(schema), name)),
            _ => None,
        }
    }

    pub fn schema_versions() -> Name {
        Name::new(Some("system"), "schema_versions")
    }

    pub fn is_system(&self) -> bool {
        self.schema == "system"
    }

    /// The table or view that this one comes with, or else this name itself.
    pub fn defined_as(&self) -> Name {
        let Name { schema, name } = self.without_live();
        let stem = Name::RESERVED_SUFFIXES.iter().find_map(|it| name.strip_suffix(it));
        Name::new(Some(&schema), stem.unwrap_or(&name))
    }

    pub fn rejected(&self) -> Name {
        Name::new(Some(&self.schema), &format!("{}_rejected", self.name))
    }

    pub fn live(&self) -> Name {
        Name::new(Some(&self.schema), &format!("{}_live", self.name))
    }

    /// The view that `NAME_live` is of, or else this name itself.
    pub fn without_live(&self) -> Name {
        Name::new(Some(&self.schema), self.name.strip_suffix("_live").unwrap_or(&self.name))
    }

    pub fn history(&self) -> Name {
        Name::new(Some(&self.schema), &format!("{}_history", self.name))
    }

    /// The changes that `NAME_history` is made from.
    pub fn history_source(&self) -> Name {
        Name::new(Some(&self.schema), self.name.strip_suffix("_history").unwrap_or(&self.name))
            .changes()
    }

    pub fn changes(&self) -> Name {
        Name::new(Some(&self.schema), &format!("{}_changes", self.name))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.schema.as_str() {
            DEFAULT_SCHEMA => out.pad(&self.name),
            schema => out.pad(&format!("{schema}.{}", self.name)),
        }
    }
}

/// An identifier as SQL compares it: in lower case unless it is quoted.
pub fn normalize(ident: &Ident) -> String {
    if ident.quote_style.is_some() { ident.value.clone() } else { ident.value.to_ascii_lowercase() }
}

/// Words that start an expression, and so cannot name a column without quotes.
const EXPRESSION_WORDS: [&str; 20] = [
    "all",
    "any",
    "array",
    "case",
    "cast",
    "check",
    "constraint",
    "current_date",
    "current_time",
    "current_timestamp",
    "current_user",
    "distinct",
    "false",
    "localtime",
    "localtimestamp",
    "not",
    "null",
    "session_user",
    "true",
    "user",
];

/// `name` as SQL text, in quotes only if it needs them.
pub fn quote(name: &str) -> String {
    let is_plain = !name.starts_with(|first: char| first.is_ascii_digit())
        && !name.is_empty()
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_');
    let is_reserved = EXPRESSION_WORDS.contains(&name.to_ascii_lowercase().as_str())
        || matches!(Token::make_word(name, None), Token::Word(word)
            if RESERVED_FOR_COLUMN_ALIAS.contains(&word.keyword)
                || RESERVED_FOR_IDENTIFIER.contains(&word.keyword));
    if is_plain && !is_reserved {
        name.into()
    } else {
        format!("\"{}\"", name.replace('"', "\"\""))
    }
}
