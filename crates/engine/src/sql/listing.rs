//! The relations that a caller can browse.

use std::collections::HashSet;

use anyhow::Result;
use arrow::datatypes::SchemaRef;
use penstock_project::{Diagnostic, Listed, ListedColumn, Name};

use crate::{Caller, Engine, Fault, history};

impl Engine {
    /// Without rejects, changes and histories, which would treble each list. They can be queried.
    pub fn listing(&self, caller: &Caller) -> Result<Vec<Listed>> {
        let (state, definitions) = (self.state()?, &self.project.definitions);
        let catalog = self.catalog(&self.session_of(caller), &state, None, caller)?;
        let describe = |name: &Name| {
            let base = name.defined_as();
            let (table, view) =
                (definitions.table(name), definitions.views.iter().find(|it| it.name == base));
            let is_live = *name == base.live() && view.is_some_and(|it| it.materialized);
            let schema = catalog.schema(name).filter(|_| *name == base || is_live)?;
            let place = |column: &str| schema.index_of(column).ok();
            let key = table
                .iter()
                .flat_map(|it| it.key.iter().filter_map(|at| place(&it.columns[*at].member.name)));
            let key: Vec<usize> = key.collect();
            let columns = schema.fields().iter().enumerate().map(|(at, field)| {
                let declared = table
                    .and_then(|it| it.columns.iter().find(|it| it.member.name == *field.name()));
                ListedColumn {
                    name: field.name().clone(),
                    kind: field.data_type().clone(),
                    not_null: key.contains(&at) || declared.is_some_and(|it| it.not_null),
                    comment: declared.and_then(|it| it.comment.clone()),
                }
            });
            let stored =
                self.relations(&state).find(|it| it.0 == *name && caller.rights.reads_all_of(name));
            Some(Listed {
                name: name.clone(),
                comment: table
                    .map(|it| &it.comment)
                    .or(view.map(|it| &it.comment))
                    .cloned()
                    .flatten(),
                query: match view.filter(|it| is_live || !it.materialized) {
                    Some(view) => Some(view.query.to_string()),
                    None => (*name == history::stale_reads()).then(|| history::STALE_READS.into()),
                },
                columns: columns.collect(),
                size: stored.map(|it| (it.2.rows(), it.2.snapshot.bytes())),
                key,
            })
        };
        Ok(catalog.names().filter_map(describe).collect())
    }

    /// Whether a search path stops at this name.
    pub fn has_relation(&self, name: &Name, caller: &Caller) -> bool {
        let (definitions, base) = (&self.project.definitions, name.defined_as());
        let mut system = history::names().chain([history::stale_reads(), Name::schema_versions()]);
        let is_defined = definitions.table(&base).is_some()
            || definitions.views.iter().any(|it| it.name == base)
            || system.any(|it| it == *name);
        is_defined && caller.rights.reads_some_of(name)
    }

    /// With the name of its time column. `given` is the name as the caller wrote it.
    pub(crate) fn columns_of(
        &self,
        name: &Name,
        given: &str,
        caller: &Caller,
    ) -> Result<(SchemaRef, Option<String>)> {
        let (state, stored) = (self.state()?, name.without_live());
        let named = self.with_plain_inputs(HashSet::from([stored.clone()]));
        let catalog = self.catalog(&self.session_of(caller), &state, Some(&named), caller)?;
        let schema = catalog.schema(name).ok_or_else(|| {
            let unknown = Diagnostic::new(format!("unknown table `{given}`"));
            Fault::UnknownRelation
                .error(unknown.suggest(given, catalog.names().map(Name::to_string)))
        })?;
        let time = self
            .relations(&state)
            .find(|it| it.0 == stored)
            .and_then(|it| it.2.snapshot.spec.time.clone());
        Ok((schema, time))
    }
}
