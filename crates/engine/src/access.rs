//! What a caller may read and write. Every interface asks here.

mod check;
mod tokens;

use std::sync::Arc;

use anyhow::Result;
use arrow::datatypes::Schema;
use datafusion::logical_expr::{Expr, ident, lit};
use penstock_project::{Name, Pattern, Role, RowFilter, Site};
use penstock_query::{Catalog, Parameter, Parameters, Session, bind};

pub(crate) use check::check_roles;
pub use tokens::{Token, TokenSummary, Verifier};

use crate::{Engine, Fault, history};

/// What a caller has shown. It is looked up anew for each query.
#[derive(Clone)]
pub enum Credential {
    /// The server's own `token`.
    Owner,
    /// Nothing, where the listener allows that.
    Anonymous,
    /// The hash of a token.
    Token(String),
}

/// Without a token, the right to everything.
#[derive(Clone)]
pub struct Rights(Option<(Arc<Token>, Arc<Role>)>);

/// How much of a relation.
enum Sight<'a> {
    Nothing,
    All,
    Filtered(&'a RowFilter),
    /// The history of the relations that the role is the admin of, or of its team's queries.
    OwnPart,
}

fn covers(patterns: &[Pattern], name: &Name) -> bool {
    patterns.iter().any(|it| it.covers(name))
}

impl Engine {
    pub fn rights(&self, credential: &Credential) -> Result<Rights> {
        let refuse = |why: &str| Fault::Unauthenticated.error(why);
        let token = match credential {
            Credential::Anonymous if !self.roles.is_empty() => {
                return Err(refuse("a token is needed"));
            }
            Credential::Owner | Credential::Anonymous => return Ok(Rights::OWNER),
            Credential::Token(hash) => self.valid_token(|it| it.sha256 == *hash),
        };
        let token = token.ok_or_else(|| refuse("the token is revoked or has expired"))?;
        let role = self.roles.get(&token.role);
        let role = role.ok_or_else(|| refuse("the token's role is no longer defined"))?;
        match token.missing_value(role) {
            Some(name) => {
                Err(refuse(&format!("the token has no value for ${name}; make a new one")))
            }
            None => Ok(Rights(Some((token, role.clone())))),
        }
    }
}

impl Rights {
    pub(crate) const OWNER: Rights = Rights(None);

    pub(crate) fn token(&self) -> Option<&Token> {
        self.0.as_ref().map(|it| &*it.0)
    }

    pub(crate) fn role(&self) -> Option<&Role> {
        self.0.as_ref().map(|it| &*it.1)
    }

    pub(crate) fn team(&self) -> Option<&str> {
        self.0.as_ref().map(|(token, role)| role.team.as_deref().unwrap_or(&token.role))
    }

    fn sight(&self, name: &Name) -> Sight<'_> {
        let Some(role) = self.role() else { return Sight::All };
        if !covers(&role.read, name) && !covers(&role.admin, name) {
            return match name.is_system() {
                true if role.admin.contains(&Pattern::All) => Sight::All,
                true if !role.admin.is_empty() => Sight::OwnPart,
                _ => Sight::Nothing,
            };
        }
        match role.filter_on(name) {
            // A rejected record is raw text, so nothing says whose it is.
            Some(_) if *name == name.defined_as().rejected() => Sight::Nothing,
            Some(filter) => Sight::Filtered(filter),
            None => Sight::All,
        }
    }

    pub fn reads_some_of(&self, name: &Name) -> bool {
        !matches!(self.sight(name), Sight::Nothing)
    }

    pub fn reads_all_of(&self, name: &Name) -> bool {
        matches!(self.sight(name), Sight::All)
    }

    pub fn writes(&self, table: &Name) -> bool {
        self.role().is_none_or(|it| covers(&it.write, table) || covers(&it.admin, table))
    }

    /// Metrics name every relation, as the history does.
    pub fn reads_metrics(&self) -> bool {
        history::names().all(|it| self.reads_all_of(&it))
    }

    /// Whether an error may suggest any relation's name.
    pub fn knows_all_names(&self) -> bool {
        self.role().is_none_or(|it| it.admin.contains(&Pattern::All))
    }

    /// Leaves of the `chosen` relations only the rows that may be read.
    pub(crate) fn filter(
        &self,
        session: &Session,
        catalog: &mut Catalog,
        chosen: impl Fn(&Name) -> bool,
    ) {
        let Some((token, role)) = &self.0 else { return };
        let names: Vec<Name> = catalog.names().cloned().collect();
        for name in names.iter().filter(|it| chosen(it)) {
            let condition = match self.sight(name) {
                Sight::Nothing | Sight::All => continue,
                Sight::OwnPart if name.name == "queries" => {
                    self.team().map(|team| ident("team").eq(lit(team)))
                }
                Sight::OwnPart => {
                    let own = names.iter().filter(|it| covers(&role.admin, it));
                    Some(
                        ident("relation")
                            .in_list(own.map(|it| lit(it.to_string())).collect(), false),
                    )
                }
                Sight::Filtered(filter) => {
                    let value = |name: &str| token.values[name].clone().into();
                    catalog.schema(name).and_then(|it| condition(session, filter, &it, value).ok())
                }
            };
            match condition {
                Some(condition) => catalog.restrict(name, condition),
                // It lacks the filter's columns, so its rows may mix what must be kept apart.
                None => catalog.remove(name),
            }
        }
    }

    /// What may not be read does not exist.
    pub(crate) fn hide(&self, catalog: &mut Catalog) {
        let hidden: Vec<Name> =
            catalog.names().filter(|it| !self.reads_some_of(it)).cloned().collect();
        hidden.iter().for_each(|name| catalog.remove(name));
    }
}

fn condition(
    session: &Session,
    filter: &RowFilter,
    columns: &Schema,
    value: impl Fn(&str) -> Parameter,
) -> Result<Expr> {
    let values: Parameters = filter.parameters.iter().map(|it| (it.clone(), value(it))).collect();
    let mut sql = filter.condition.clone();
    bind(&mut sql, &values, &Site::of_text("", ""))?;
    session.condition(&sql, columns).map_err(|it| anyhow::Error::msg(penstock_query::message(&it)))
}
