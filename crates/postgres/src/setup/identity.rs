//! Whether a table's changes say which row of its copy they are to.

use anyhow::{Result, ensure};

use super::Copy;
use crate::client::identifier;
use crate::{SourceColumn, SourceTable, UniqueKey, Wanted};

pub(super) fn check_key(copy: &Copy, leaves: &[SourceTable], wanted: &Wanted) -> Result<()> {
    let (table, replica, source) = (&wanted.table, wanted.replica(), &copy.source);
    let key: Vec<&SourceColumn> =
        copy.columns.iter().filter(|it| table.key.contains(&it.1)).map(|it| &it.0).collect();
    ensure!(
        key.len() == table.key.len(),
        "the key of `{}` must be columns of {replica}",
        table.name
    );
    let is_within_key = |unique: &&UniqueKey| {
        unique.columns.iter().all(|name| key.iter().any(|it| it.name == *name))
    };
    ensure!(
        source.unique_keys.iter().any(|it| is_within_key(&it)),
        "nothing keeps the key of `{}` unique in {replica} after every change\n\
         help: declare that table's own key, or run `ALTER TABLE {} ADD {} ({})`",
        table.name,
        source.sql_name(),
        if source.has_primary_key { "UNIQUE" } else { "PRIMARY KEY" },
        key.iter().map(|it| identifier(&it.name)).collect::<Vec<_>>().join(", ")
    );
    let holds_key = |unique: &UniqueKey| key.iter().all(|it| unique.columns.contains(&it.name));
    let fix = |leaf: &SourceTable| {
        let index = leaf.unique_keys.iter().filter(is_within_key).find(|it| holds_key(it));
        let index = index.filter(|_| key.iter().all(|it| !it.is_nullable));
        let identity =
            index.map_or("FULL".into(), |it| format!("USING INDEX {}", identifier(&it.index)));
        format!("ALTER TABLE {} REPLICA IDENTITY {identity}", leaf.sql_name())
    };
    let is_fit = |leaf: &SourceTable| {
        leaf.has_full_identity || leaf.unique_keys.iter().any(|it| it.is_identity && holds_key(it))
    };
    let fixes: Vec<String> = leaves.iter().filter(|it| !is_fit(it)).map(fix).collect();
    ensure!(
        fixes.is_empty(),
        "the replica identity of {replica} lacks the key of `{}`, so its deletes would too\nhelp: run `{}`",
        table.name,
        fixes.join("; ")
    );
    Ok(())
}
