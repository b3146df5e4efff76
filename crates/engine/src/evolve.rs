//! Compares definitions with what the lake holds. A change that could lose or falsify stored rows
//! is refused.

use anyhow::Result;
use penstock_ingest::{PinnedTable, Stored, specs};
use penstock_project::{Diagnostic, Name, Site, Table, hidden};
use penstock_store::{Pinned, Snapshot, TableSpec, type_name};
use penstock_views::Materialized;

use crate::Engine;
use crate::state::State;

impl Engine {
    /// For each table, what applying its definition would do, in words.
    pub(crate) fn check_definitions(&self, state: &State) -> Result<Vec<Vec<String>>, Diagnostic> {
        let definitions = &self.project.definitions;
        let is_rebuilt = |(view, stored): &(&Materialized, &Pinned)| {
            stored.snapshot.ledger.view.as_ref().is_none_or(|it| it.definition != view.definition)
        };
        for (view, Pinned { snapshot, .. }) in
            self.views.iter().zip(&state.derived).filter(is_rebuilt)
        {
            let Some(stored) = &snapshot.ledger.view else {
                if snapshot.files.is_empty() {
                    continue;
                }
                return Err(self.refusal(
                    &view.site,
                    &[&view.name],
                    "the lake holds a table of this name",
                ));
            };
            // The ledger knows what was frozen at its last commit; more may have expired since.
            let inputs = self
                .relations(state)
                .filter(|(name, ..)| snapshot.ledger.consumed.contains_key(&name.to_string()));
            let expired = inputs.map(|(name, _, input)| {
                match view.scans.iter().find(|it| it.input == name) {
                    Some(scan) if scan.map.earliest.is_some() => {
                        view.affected(scan, &input.snapshot.expired())
                    }
                    _ => input.snapshot.expired(),
                }
            });
            let frozen = expired.fold(stored.frozen.clone(), |all, more| all.union(&more));
            if snapshot.files_within(&frozen).next().is_some() {
                let message = format!(
                    "`{}` cannot be rebuilt for this definition: it has frozen intervals, whose input has expired",
                    view.name
                );
                return Err(view
                    .site
                    .error(message)
                    .help("undo the change, and give the new query a name of its own"));
            }
        }
        definitions
            .tables
            .iter()
            .zip(&state.tables)
            .map(|(table, stored)| self.table_changes(table, stored))
            .collect()
    }

    fn table_changes(
        &self,
        table: &Table,
        stored: &PinnedTable,
    ) -> Result<Vec<String>, Diagnostic> {
        let specs = specs(table, self.zone());
        let names: Vec<&Name> = specs.iter().map(|(name, _)| name).collect();
        let mut changes = Vec::new();
        for ((_, declared), pinned) in specs.iter().zip(stored.parts()) {
            let more = differences(table, pinned, declared)
                .map_err(|(site, why)| self.refusal(site, &names, &why))?;
            changes.extend(
                more.into_iter().filter(|change| !changes.contains(change)).collect::<Vec<_>>(),
            );
        }
        Ok(changes)
    }

    fn refusal(&self, site: &Site, names: &[&Name], why: &str) -> Diagnostic {
        let folder = |name: &&Name| {
            self.project.settings.lake.join(&name.schema).join(&name.name).display().to_string()
        };
        let folders: Vec<String> = names.iter().map(folder).collect();
        site.error(format!("this definition does not fit the stored rows: {why}")).help(format!(
            "undo the change or choose another name; to start afresh from the input files, delete {}",
            folders.join(" and ")
        ))
    }

    pub(crate) fn apply_definitions(&self) -> Result<()> {
        self.check_definitions(&self.state()?)?;
        (0..self.project.definitions.tables.len()).try_for_each(|at| {
            self.change_table(at, &(), |loader, stored| {
                self.apply_definition(loader.table, stored)?;
                loader.complete(stored)
            })
        })
    }

    /// Creates the table, or commits a change that [`Engine::check_definitions`] has allowed.
    pub(crate) fn apply_definition(&self, table: &Table, stored: &mut Stored) -> Result<()> {
        for ((_, declared), snapshot) in
            specs(table, self.zone()).into_iter().zip(stored.snapshots_mut())
        {
            let spec = keeping_raw(snapshot, declared);
            if snapshot.version.is_none() || snapshot.spec != spec {
                let mut commit = snapshot.begin(if snapshot.version.is_none() {
                    "CREATE TABLE"
                } else {
                    "ALTER TABLE"
                });
                commit.ledger.view = None;
                if table.is_keyed() && spec.schema != snapshot.spec.schema {
                    // Its files are read again, which fills the new column.
                    commit.ledger.files_are_whole = false;
                }
                commit.spec = spec;
                *snapshot = snapshot.commit(commit)?;
            }
        }
        Ok(())
    }
}

/// Turning `keep_raw` off stops filling `_raw`, but keeps what it holds.
fn keeping_raw(snapshot: &Snapshot, mut declared: TableSpec) -> TableSpec {
    let kept = snapshot
        .spec
        .schema
        .fields()
        .find(hidden::RAW)
        .filter(|_| declared.schema.index_of(hidden::RAW).is_err());
    if let Some((_, raw)) = kept {
        let fields: Vec<_> = declared.schema.fields().iter().chain([raw]).cloned().collect();
        declared.schema = arrow::datatypes::Schema::new(fields).into();
    }
    declared
}

fn differences<'a>(
    table: &'a Table,
    Pinned { snapshot, tail }: &Pinned,
    declared: &TableSpec,
) -> Result<Vec<String>, (&'a Site, String)> {
    let (stored, declared) = (&snapshot.spec, &keeping_raw(snapshot, declared.clone()));
    match snapshot.version {
        None => return Ok(vec!["create".into()]),
        Some(_) if stored == declared => return Ok(Vec::new()),
        Some(_) if snapshot.files.is_empty() && tail.is_empty() => {
            return Ok(vec!["change the definition".into()]);
        }
        Some(_) => {}
    }
    let refuse = |why: &str| Err((&table.site, why.to_owned()));
    if snapshot.ledger.view.is_some() {
        return refuse("the lake holds a materialized view of this name");
    }
    if stored.key != declared.key {
        return refuse("the primary key has changed");
    }
    if stored.time != declared.time {
        return refuse("the time column has changed");
    }
    if let Some(gone) =
        stored.schema.fields().iter().find(|field| declared.schema.index_of(field.name()).is_err())
    {
        return refuse(&format!("the column `{}` is no longer declared", gone.name()));
    }
    let mut changes = Vec::new();
    for (column, field) in table.columns.iter().zip(declared.schema.fields()) {
        let name = field.name();
        match stored.schema.field_with_name(name) {
            Ok(before) if before.data_type() == field.data_type() => {}
            Ok(before) => {
                return Err((
                    &column.site,
                    format!("`{name}` is stored as {}", type_name(before.data_type())),
                ));
            }
            Err(_) if column.not_null || column.default.is_some() || column.generated.is_some() => {
                return Err((
                    &column.site,
                    format!("earlier rows would have no value for `{name}`"),
                ));
            }
            Err(_) => changes.push(format!("add the column {name}, NULL in earlier rows")),
        }
    }
    Ok(if changes.is_empty() { vec!["update comments or options".into()] } else { changes })
}
