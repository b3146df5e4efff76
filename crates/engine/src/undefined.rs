//! Tables and views that the lake holds, but the project no longer defines. Their data stays until
//! it is dropped by name.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Result, ensure};
use object_store::path::Path;
use penstock_project::{Diagnostic, Name};
use penstock_store::TableSpec;

use crate::{Engine, history};

/// With the tables that go with it.
fn family(name: &Name) -> [Name; 3] {
    [name.rejected(), name.changes(), name.clone()]
}

impl Engine {
    fn undefined_tables(&self) -> Result<Vec<Name>> {
        let (lake, defined) =
            (&self.session.lake, self.places().map(|it| it.0).collect::<HashSet<_>>());
        let folders = |within: Option<&Path>| {
            anyhow::Ok(
                lake.runtime.block_on(lake.storage.list_with_delimiter(within))?.common_prefixes,
            )
        };
        let mut names = Vec::new();
        for schema in folders(None)?.iter().filter(|it| it.filename() != Some(history::SCHEMA)) {
            for folder in folders(Some(schema))? {
                let name = Name::new(schema.filename(), folder.filename().unwrap_or_default());
                // A lake may share its folder with what is not Penstock's.
                let is_ours = |it: &Path| it.filename() == Some("_penstock");
                if !defined.contains(&name) && folders(Some(&folder))?.iter().any(is_ours) {
                    names.push(name);
                }
            }
        }
        Ok(names)
    }

    pub(crate) fn undefined(&self) -> Result<Vec<String>> {
        let names = self.undefined_tables()?;
        let belong: HashSet<Name> =
            names.iter().flat_map(|it| [it.rejected(), it.changes()]).collect();
        Ok(names.iter().filter(|name| !belong.contains(name)).map(Name::to_string).collect())
    }

    /// Deletes their data for good: all of them, or if one is not undefined, none. Gives the
    /// replication slots that they were read through, and no table is any more.
    pub fn drop_undefined(&self, names: &[String]) -> Result<BTreeSet<String>> {
        let mut slots = BTreeSet::new();
        let (undefined, lake) = (self.writer().and(self.undefined_tables())?, &self.session.lake);
        for given in names {
            let name = Name::parse(given);
            ensure!(
                self.places().all(|it| it.0 != name),
                "`{name}` is still defined; remove its definition first"
            );
            if !undefined.contains(&name) {
                let error = Diagnostic::new(format!("the lake holds no `{name}` to drop"));
                return Err(error.suggest(given, self.undefined()?).into());
            }
        }
        for name in
            names.iter().flat_map(|it| family(&Name::parse(it))).filter(|it| undefined.contains(it))
        {
            // One that an earlier drop left half deleted does not open, and has no log any more.
            let any = TableSpec::new(arrow::datatypes::Schema::empty().into(), None);
            if let Ok(opened) = self.open_all([(name.clone(), any)].into_iter()) {
                slots.extend(opened[0].ledger.replica.iter().map(|it| it.slot().to_owned()));
                remove_folder(&self.local.logs()?.folder.join(&opened[0].id))?;
            }
            lake.delete_table(&Path::from_iter([name.schema.as_str(), &name.name]))?;
            // Object storage has no folders, so it leaves the empty ones.
            remove_folder(&self.folder.lake.join(&name.schema).join(&name.name))?;
        }
        for state in self.writer()?.tables.iter().filter_map(|it| it.intake.replica()) {
            slots.remove(state.slot());
        }
        Ok(slots)
    }
}

fn remove_folder(path: &std::path::Path) -> std::io::Result<()> {
    if path.try_exists()? { fs_err::remove_dir_all(path) } else { Ok(()) }
}
