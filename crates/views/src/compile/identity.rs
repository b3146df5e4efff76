//! What makes two definitions of a view the same.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use arrow::datatypes::Schema;
use datafusion::sql::sqlparser::ast::{ObjectName, Query, Spanned};
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer};
use penstock_project::{Name, Site, SqlDialect, View, normalize, relations_read};
use penstock_query::Session;
use penstock_store::type_name;
use penstock_timeline::{Instant, Zone};
use twox_hash::XxHash3_128;

use crate::{Definition, ViewTime};

/// What a query amounts to with the plain views under it written out.
pub(crate) struct Expansion {
    /// Of the syntax, not the plan: comments, layout and library upgrades do not change it.
    pub hash: u128,
    literal_hash: u128,
    text: Arc<str>,
    beneath: BTreeMap<Name, Arc<str>>,
    pub volatile_part: Option<(String, Site)>,
}

pub(crate) type PlainViews<'a> = HashMap<&'a Name, Expansion>;

pub(crate) fn hash(text: &str) -> u128 {
    XxHash3_128::oneshot(text.as_bytes())
}

impl Expansion {
    pub fn of(session: &Session, query: &Query, site: &Site, plain: &PlainViews) -> Self {
        let names = relations_read(query);
        let beneath: Vec<(&&Name, &Expansion)> =
            names.iter().filter_map(|name| plain.get_key_value(&Name::from_sql(name)?)).collect();
        let own_call = session.volatile_call(query);
        let own_call =
            own_call.map(|name| (format!("{}()", normalize(&name)), site.narrow(name.span)));
        let is_moving = |name: &&ObjectName| {
            Name::from_sql(name).is_some_and(|it| {
                it.schema == "information_schema"
                    || it != it.without_live()
                    || it == Name::schema_versions()
            })
        };
        let moving =
            names.iter().find(is_moving).map(|name| (name.to_string(), site.narrow(name.span())));
        let with_beneath = |text: &str, pick: fn(&Expansion) -> u128| {
            hash(&format!(
                "{text} {:?}",
                beneath.iter().map(|(_, it)| pick(it)).collect::<Vec<_>>()
            ))
        };
        let texts =
            beneath.iter().flat_map(|(name, it)| it.beneath.iter().chain([(**name, &it.text)]));
        let sql = query.to_string();
        Expansion {
            hash: with_beneath(&without_style(&sql), |it| it.hash),
            literal_hash: with_beneath(&sql, |it| it.literal_hash),
            text: format!("{query:#}").into(),
            beneath: texts.map(|(name, text)| (name.clone(), text.clone())).collect(),
            volatile_part: own_call
                .or(moving)
                .or_else(|| beneath.iter().find_map(|(_, it)| it.volatile_part.clone())),
        }
    }

    pub fn definition(
        &self,
        view: &View,
        schema: &Schema,
        time: Option<(&str, ViewTime)>,
        rebuild_from: Option<Instant>,
        zone: Zone,
    ) -> Definition {
        let columns =
            schema.fields().iter().map(|it| format!("{} {}", it.name(), type_name(it.data_type())));
        let columns = columns.collect::<Vec<_>>().join(", ");
        let (name, interval) =
            time.map(|(name, it)| (name, it.interval.to_string())).unwrap_or_default();
        let shape = format!("{zone} {name} {interval} {columns}");

        let mut options =
            Vec::from_iter(rebuild_from.map(|it| format!("rebuild_from: {}", zone.format(it))));
        if let Some(script) = &view.script {
            let format = if script.speaks_arrow { "arrow" } else { "json" };
            options.push(format!("command: {:?}, with {format}", script.command));
            options.extend(
                script
                    .depends
                    .iter()
                    .map(|it| format!("depends: {}, with the hash {:032x}", it.name, it.hash)),
            );
        }
        let identity = |query: u128| {
            format!("{:032x}", hash(&format!("{query} {shape}{}", options.join("\n"))))
        };
        let notes = [format!("columns: {columns}"), format!("timezone: {zone}")].into_iter();
        let notes = notes
            .chain(time.map(|_| format!("intervals: {interval}, by {name}")))
            .chain(options.clone());
        let beneath =
            self.beneath.iter().map(|(name, text)| format!("/* the view {name} */\n{text}"));
        let lines = [self.text.to_string()]
            .into_iter()
            .chain(notes.map(|it| format!("/* {it} */")))
            .chain(beneath);
        Definition {
            hash: identity(self.hash),
            literal_hash: identity(self.literal_hash),
            text: lines.map(|line| line + "\n").collect(),
        }
    }
}

/// Without what formatters change: letter case, and words that may be left out.
fn without_style(sql: &str) -> String {
    let Ok(mut tokens) = Tokenizer::new(&SqlDialect, sql).with_unescape(false).tokenize() else {
        return sql.into();
    };
    tokens.retain(|token| !matches!(token, Token::Whitespace(_)));
    let keyword = |at: usize| match tokens.get(at) {
        Some(Token::Word(word)) => word.keyword,
        _ => Keyword::NoKeyword,
    };
    let spelling = |(at, token): (usize, &Token)| match (keyword(at), keyword(at + 1), token) {
        (Keyword::AS, ..) | (Keyword::INNER | Keyword::OUTER, Keyword::JOIN, _) => None,
        (.., Token::Word(word)) if word.quote_style.is_none() => {
            Some(word.value.to_ascii_lowercase())
        }
        _ => Some(token.to_string()),
    };
    tokens.iter().enumerate().filter_map(spelling).collect::<Vec<_>>().join(" ")
}
