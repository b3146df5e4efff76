//! Compares tables' definitions with what the lake holds, and applies them.

use std::sync::Arc;

use anyhow::Result;
use penstock_ingest::{Loader, Migration, Misfit, PinnedTable, Progress, Rewritten, Stored, specs};
use penstock_project::{Diagnostic, Name, Site, Table, hidden};
use penstock_query::Rules;
use penstock_store::threads::lock;
use penstock_store::{Pinned, Snapshot, TableSpec};

use crate::state::State;
use crate::{Engine, registry};

/// The position of `NAME_rejected` among a table's parts. It does not have the table's columns.
const REJECTS: usize = 1;

/// What applying a table's definition does.
#[derive(Default)]
pub(crate) struct TableChange {
    pub words: Vec<String>,
    pub rewritten_bytes: u64,
    /// The columns whose stored values change.
    pub altered: Vec<String>,
}

impl Engine {
    /// Refuses any change that could lose or falsify stored rows.
    pub(crate) fn check_definitions(&self, state: &State) -> Result<Vec<TableChange>, Diagnostic> {
        (0..self.views.len()).try_for_each(|at| self.check_view(at, state))?;
        let tables = self.project.definitions.tables.iter().zip(&state.tables);
        tables.map(|(table, stored)| self.table_change(table, stored)).collect()
    }

    fn table_change(&self, table: &Table, stored: &PinnedTable) -> Result<TableChange, Diagnostic> {
        let mut change = TableChange::default();
        let mut differs = registry::is_current(table, &stored.appended.snapshot) == Some(false);
        for (part, ((_, declared), Pinned { snapshot, tail, .. })) in
            specs(table, self.zone()).into_iter().zip(stored.parts()).enumerate()
        {
            let declared = keeping_raw(snapshot, declared);
            if part == REJECTS || snapshot.spec == declared {
                continue;
            }
            differs = true;
            if snapshot.files.is_empty() && tail.is_empty() && stored.unflushed.is_none() {
                continue;
            }
            if snapshot.ledger.view.is_some() {
                return Err(refusal(
                    &table.site,
                    &table.name,
                    "the lake holds a materialized view of this name",
                    None,
                ));
            }
            let migration = Migration::new(table, snapshot, &declared)
                .map_err(|Misfit { site, why, help }| refusal(site, &table.name, &why, help))?;
            let files = migration.files();
            change.rewritten_bytes += files.iter().map(|file| file.bytes).sum::<u64>();
            change.altered.extend(migration.altered().filter(|_| !files.is_empty()));
            change.words = migration.changes();
        }
        if stored.appended.snapshot.version.is_none() {
            change.words = vec!["create".into()];
        } else if differs && change.words.is_empty() {
            change.words.push("update the definition".into());
        }
        Ok(change)
    }

    pub(crate) fn apply_definitions(&self) -> Result<()> {
        self.check_definitions(&self.state()?)?;
        (0..self.project.definitions.tables.len()).try_for_each(|at| {
            self.change_table(at, &(), |loader, stored| {
                self.apply_definition(at, loader, stored)?;
                loader.complete(stored)
            })
        })
    }

    /// Creates the table, or commits a change that [`Engine::check_definitions`] has allowed.
    pub(crate) fn apply_definition(
        &self,
        at: usize,
        loader: &Loader,
        stored: &mut Stored,
    ) -> Result<()> {
        let (writer, table) = (self.writer()?, loader.table);
        let declared = specs(table, self.zone()).into_iter().zip(stored.snapshots());
        let declared: Vec<_> =
            declared.map(|((_, spec), snapshot)| keeping_raw(snapshot, spec)).collect();
        let differs = |(spec, snapshot): (&TableSpec, &Arc<Snapshot>)| {
            snapshot.version.is_none() || snapshot.spec != *spec
        };
        let is_altered = declared.iter().zip(stored.snapshots()).any(differs);
        if !is_altered && registry::is_current(table, &stored.appended) == Some(true) {
            return Ok(());
        }
        if is_altered && stored.snapshots().all(|it| it.version.is_some()) {
            // The log holds rows with the old columns.
            loader.flush(stored, &writer.tables[at].intake, self.timekeeper.read().now)?;
        }
        let words = self.table_change(table, &stored.clone().into())?.words;
        for (part, (spec, snapshot)) in declared.into_iter().zip(stored.snapshots_mut()).enumerate()
        {
            let mut commit = snapshot.begin(if snapshot.version.is_none() {
                "CREATE TABLE"
            } else {
                "ALTER TABLE"
            });
            if part == 0 {
                commit.ledger.schemas = registry::record(table, snapshot, &words)?;
            }
            if !differs((&spec, snapshot)) && commit.ledger == snapshot.ledger {
                continue;
            }
            if let Some(migration) = migration(table, part, snapshot, &spec) {
                let mut rewritten = lock(&writer.custody.rewritten);
                self.rewrite(&migration, &mut rewritten, loader.progress)?;
                commit.remove = migration.files().into_iter().cloned().collect();
                commit.add = commit
                    .remove
                    .iter()
                    .filter_map(|it| rewritten.remove(&it.name))
                    .flatten()
                    .collect();
                let altered = migration.altered().filter(|_| !commit.remove.is_empty());
                commit
                    .ledger
                    .column_changes
                    .extend(altered.map(|name| (name, snapshot.next_version())));
            }
            (commit.ledger.view, commit.ledger.previous) = (None, None);
            let own = |spec: &TableSpec| {
                let fields = spec.schema.fields().iter().cloned();
                fields.filter(|it| !hidden::ALL.contains(&it.name().as_str())).collect::<Vec<_>>()
            };
            if table.is_keyed() && own(&spec) != own(&snapshot.spec) {
                // Its files are read again, which fills the new column.
                commit.ledger.files_are_whole = false;
            }
            commit.spec = spec;
            *snapshot = snapshot.commit(commit)?;
        }
        Ok(())
    }

    /// Writes the files that applying the definitions will need, while another engine serves.
    pub(crate) fn rewrite_ahead(
        &self,
        state: &State,
        progress: &dyn Progress,
    ) -> Result<Rewritten> {
        let mut rewritten = Rewritten::new();
        for (table, stored) in self.project.definitions.tables.iter().zip(&state.tables) {
            for (part, ((_, spec), Pinned { snapshot, .. })) in
                specs(table, self.zone()).into_iter().zip(stored.parts()).enumerate()
            {
                if let Some(migration) =
                    migration(table, part, snapshot, &keeping_raw(snapshot, spec))
                {
                    self.rewrite(&migration, &mut rewritten, progress)?;
                }
            }
        }
        Ok(rewritten)
    }

    fn rewrite(
        &self,
        migration: &Migration,
        done: &mut Rewritten,
        progress: &dyn Progress,
    ) -> Result<()> {
        let rules = Rules::new(&self.session, &migration.for_earlier_rows())?;
        migration.rewrite(done, &rules, self.session.threads, progress)
    }
}

/// `None` if there are no rows to bring along.
fn migration<'a>(
    table: &'a Table,
    part: usize,
    stored: &'a Snapshot,
    spec: &'a TableSpec,
) -> Option<Migration<'a>> {
    let is_needed = part != REJECTS && !stored.files.is_empty() && stored.spec != *spec;
    is_needed.then(|| Migration::new(table, stored, spec).ok()).flatten()
}

pub(crate) fn refusal(site: &Site, name: &Name, why: &str, help: Option<String>) -> Diagnostic {
    let afresh = || {
        format!(
            "undo the change or choose another name; to delete the stored rows, remove the definition and run `penstock run --drop {name}`"
        )
    };
    site.error(format!("this definition does not fit the stored rows: {why}"))
        .help(help.unwrap_or_else(afresh))
}

/// Turning `keep_raw` off stops filling `_raw`, but keeps what it holds. So for `_position`.
fn keeping_raw(snapshot: &Snapshot, mut declared: TableSpec) -> TableSpec {
    let is_kept = |name: &String| {
        [hidden::RAW, hidden::HEADER, hidden::POSITION].contains(&name.as_str())
            && declared.schema.index_of(name).is_err()
    };
    let kept = snapshot.spec.schema.fields().iter().filter(|field| is_kept(field.name()));
    let fields: Vec<_> = declared.schema.fields().iter().chain(kept).cloned().collect();
    declared.schema = arrow::datatypes::Schema::new(fields).into();
    declared
}
