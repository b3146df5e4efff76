//! The relations that a statement names, as it must see them.

use std::collections::HashSet;

use anyhow::Result;
use datafusion::sql::sqlparser::ast;
use penstock_ingest::Detail;
use penstock_project::{Name, Table, relations_read};
use penstock_query::{Catalog, Session};

use super::Statement;
use crate::state::State;
use crate::{Caller, Engine, history};

fn names(syntax: &impl ast::Visit) -> impl Iterator<Item = Name> {
    relations_read(syntax).into_iter().filter_map(|it| Some(Name::from_sql(&it)?.without_live()))
}

impl Engine {
    /// What a statement reads itself or through plain views. `None` if it may need everything.
    pub(super) fn named_by(&self, statement: &ast::Statement) -> Option<HashSet<Name>> {
        let named = self.with_plain_inputs(names(statement).collect());
        let is_plain = matches!(statement, ast::Statement::Query(_))
            && named.iter().all(|it| it.schema != "information_schema");
        is_plain.then_some(named)
    }

    pub(super) fn with_plain_inputs(&self, mut named: HashSet<Name>) -> HashSet<Name> {
        for view in self.project.definitions.views.iter().rev().filter(|view| !view.materialized) {
            if named.contains(&view.name) {
                named.extend(names(&view.query));
            }
        }
        named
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

    /// What the caller may read. A plain view reads its inputs with the project's rights.
    pub(super) fn catalog(
        &self,
        session: &Session,
        state: &State,
        named: Option<&HashSet<Name>>,
        caller: &Caller,
    ) -> Result<Catalog> {
        let (mut catalog, stale_reads) =
            (self.stored_catalog(session, state, named)?, history::stale_reads());
        caller.rights.filter(session, &mut catalog, |_| true);
        // It comes after the filters, so that it shows no SQL which `system.queries` would not.
        let plan = || {
            let Statement { syntax, site } = Statement::one(history::STALE_READS).ok()?;
            session.plan(&catalog, syntax, &site).ok()
        };
        match named.is_none_or(|it| it.contains(&stale_reads)).then(plan).flatten() {
            Some(plan) => {
                catalog.add_view(stale_reads.clone(), plan, history::STALE_READS.into())?
            }
            None => catalog.add_unavailable(stale_reads.clone()),
        }
        catalog.remove(&stale_reads.live());
        caller.rights.filter(session, &mut catalog, |it| *it == stale_reads);
        caller.rights.hide(&mut catalog);
        Ok(catalog)
    }

    /// Everything with the columns that it is stored with, which a `run` may be about to change.
    /// Only the plain views that are `named` are planned.
    fn stored_catalog(
        &self,
        session: &Session,
        state: &State,
        named: Option<&HashSet<Name>>,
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
        if named.is_none_or(|named| named.contains(&Name::schema_versions())) {
            catalog.add_table(Name::schema_versions(), self.schema_versions_table(state)?);
        }
        for view in self.project.definitions.views.iter().filter(|view| !view.materialized) {
            let is_named = named.is_none_or(|named| named.contains(&view.name));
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
