//! `NAME_history`: a plain view over a keyed table's changes, with the time that each row held.

use sqlparser::ast::Ident;
use sqlparser::parser::Parser;

use crate::{SqlDialect, Table, View};

/// The alias by which a plan shows that it reads a history.
pub const HISTORY_MARK: &str = "penstock history";

impl Table {
    pub(crate) fn history(&self) -> View {
        let quoted = |name: &str| Ident::with_quote('"', name).to_string();
        // A column of the table's own gives way.
        let shown = |name: &str| match name.to_lowercase().as_str() {
            "valid_from" | "valid_to" => quoted(&format!("source_{name}")),
            _ => quoted(name),
        };
        let names = || self.columns.iter().map(|it| it.member.name.as_str());
        let renamed: String =
            names().map(|it| format!("{} AS {}, ", quoted(it), shown(it))).collect();
        let columns: String = names().map(|it| shown(it) + ", ").collect();
        let by_key = |spell: &dyn Fn(&str) -> String| {
            let key = self.key.iter().map(|at| spell(&self.columns[*at].member.name));
            format!("PARTITION BY {} ORDER BY _load, _sequence", key.collect::<Vec<_>>().join(", "))
        };
        let (changes, stored_order, order) = (self.name.changes(), by_key(&quoted), by_key(&shown));
        // A source's clock can run backwards, but a row never starts before the one that it replaces.
        let sql = format!(
            r#"SELECT * FROM (
                SELECT {columns} valid_from, valid_to FROM (
                    SELECT {columns} _op, valid_from, lead(valid_from) OVER ({order}) AS valid_to FROM (
                        SELECT {renamed} _op, _load, _sequence,
                            max(coalesce(_changed_at, _ingested_at))
                                OVER ({stored_order} ROWS UNBOUNDED PRECEDING) AS valid_from
                        FROM {}.{}))
                WHERE _op = 'upsert' AND (valid_to IS NULL OR valid_to > valid_from)
            ) AS "{HISTORY_MARK}""#,
            quoted(&changes.schema),
            quoted(&changes.name)
        );
        let query = Parser::new(&SqlDialect).try_with_sql(&sql).and_then(|mut it| it.parse_query());
        View::plain(self.name.history(), self.site.clone(), query.expect("every name is quoted"))
    }
}
