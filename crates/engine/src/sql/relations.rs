//! The relations that a statement names, as it must see them.

use std::collections::HashSet;

use anyhow::Result;
use datafusion::sql::sqlparser::ast;
use penstock_ingest::Detail;
use penstock_project::{Name, Table, relations_read};
use penstock_query::{Catalog, Session};

use crate::Engine;
use crate::state::State;

impl Engine {
    /// What a statement reads itself or through plain views. `None` if it may need everything.
    pub(super) fn named_by(&self, statement: &ast::Statement) -> Option<HashSet<Name>> {
        let names = |read: Vec<ast::ObjectName>| {
            read.into_iter().filter_map(|it| Some(Name::from_sql(&it)?.without_live()))
        };
        let mut named: HashSet<Name> = names(relations_read(statement)).collect();
        for view in self.project.definitions.views.iter().rev().filter(|view| !view.materialized) {
            if named.contains(&view.name) {
                named.extend(names(relations_read(&view.query)));
            }
        }
        let is_plain = matches!(statement, ast::Statement::Query(_))
            && named.iter().all(|it| it.schema != "information_schema");
        is_plain.then_some(named)
    }

    /// How much a statement needs to know of each keyed table's unflushed changes.
    pub(super) fn details_for(
        &self,
        statement: &ast::Statement,
        named: Option<&HashSet<Name>>,
    ) -> impl Fn(&Table) -> Option<Detail> + use<> {
        let plain = self
            .project
            .definitions
            .views
            .iter()
            .filter(|it| !it.materialized && named.is_none_or(|all| all.contains(&it.name)));
        let mut read = relations_read(statement)
            .into_iter()
            .chain(plain.flat_map(|it| relations_read(&it.query)));
        let is_live = read.any(|it| Name::from_sql(&it).is_some_and(|it| it != it.without_live()));
        let named = named.cloned().map(|it| if is_live { self.upstream(it) } else { it });
        move |table| match &named {
            Some(named) if !named.contains(&table.name.changes()) => named
                .contains(&table.name)
                .then_some(if is_live { Detail::Changes } else { Detail::Rows }),
            _ => Some(Detail::Changes),
        }
    }

    /// Everything with the columns that it is stored with, which a `run` may be about to change.
    /// Only the plain views that are `named` are planned.
    pub(super) fn stored_catalog(
        &self,
        session: &Session,
        state: &State,
        named: Option<HashSet<Name>>,
    ) -> Result<Catalog> {
        let mut catalog = Catalog::default();
        for (name, place, pinned) in self.relations(state) {
            match self.view_at(place) {
                Some(view) => {
                    catalog.add_materialized_view(name, pinned.clone(), &view.spec.schema, None);
                    view.is_script().then(|| catalog.withhold_live(&view.name));
                }
                None => catalog.add_table(name, pinned.clone()),
            }
        }
        if named.as_ref().is_none_or(|named| named.contains(&Name::schema_versions())) {
            catalog.add_table(Name::schema_versions(), self.schema_versions_table(state)?);
        }
        for view in self.project.definitions.views.iter().filter(|view| !view.materialized) {
            let is_named = named.as_ref().is_none_or(|named| named.contains(&view.name));
            let plan = || {
                session.plan(&catalog, ast::Statement::Query(view.query.clone()), &view.site).ok()
            };
            match is_named.then(plan).flatten() {
                Some(plan) => catalog.add_view(view.name.clone(), plan, view.query.to_string())?,
                None => catalog.add_unavailable(view.name.clone()),
            }
        }
        Ok(catalog)
    }
}
