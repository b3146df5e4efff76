//! Checks a database and its tables, and makes the publication. Each mistake names
//! its fix.

mod identity;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use penstock_project::{Member, Replica};
use penstock_store::ReplicaState;
use penstock_wire::content_hash;
use serde::Deserialize;

use crate::catalog::{self, SourceColumn, SourceTable};
use crate::client::{Client, identifier, literal};
use crate::{Subscription, Wanted};
use identity::check_key;

/// A table, and the source's columns that it takes.
pub(crate) struct Copy {
    pub source: SourceTable,
    /// Each with the position of its column in the table.
    pub columns: Vec<(SourceColumn, usize)>,
    pub shape: String,
    pub partitions: Vec<SourceTable>,
    /// The table's columns that the source no longer has.
    pub missing: Vec<String>,
}

#[derive(Deserialize)]
struct Published {
    oid: u32,
    /// Changes if the table has been out of the publication.
    membership: String,
    is_partial: bool,
}

/// Gives what tells this database and slot from any other.
pub(crate) fn check_server(client: &mut Client, subscription: &Subscription) -> Result<String> {
    ensure!(client.0.server_version() >= 130_000, "it needs PostgreSQL 13 or later");
    let level = client.text("SHOW wal_level")?;
    ensure!(
        level == "logical",
        "its wal_level is {level}\nhelp: run `ALTER SYSTEM SET wal_level = logical`, and restart PostgreSQL"
    );
    let database = "SELECT system_identifier || '/' || (SELECT oid FROM pg_database WHERE datname = current_database()) \
                    FROM pg_control_system()";
    Ok(format!("{}/{}", client.text(database)?, subscription.slot))
}

pub(crate) fn connect_for_replication(
    control: &mut Client,
    subscription: &Subscription,
) -> Result<Client> {
    Client::connect(&subscription.address, true).or_else(|error| {
        let may = control
            .text("SELECT rolreplication OR rolsuper FROM pg_roles WHERE rolname = current_user")?;
        ensure!(may == "t", "{error}\nhelp: run `ALTER ROLE {} REPLICATION`", user(control)?);
        Err(error)
    })
}

fn user(client: &mut Client) -> Result<String> {
    client.text("SELECT quote_ident(current_user)")
}

/// Adds the tables to the publication if need be. One that is unfit is never added, as that would
/// make the database refuse its updates.
pub(crate) fn copies(client: &mut Client, subscription: &Subscription) -> Result<Vec<Copy>> {
    let replicas = || subscription.tables.iter().map(Wanted::replica);
    let found = catalog::named(client, replicas().map(|it| [&*it.schema, &*it.table]))?;
    let mut copies = Vec::new();
    for wanted in &subscription.tables {
        let replica @ Replica { schema, table, .. } = wanted.replica();
        let source = found.iter().find(|it| it.schema == *schema && it.name == *table);
        let source = source.with_context(|| {
            format!(
                "it has no table {replica}\nhelp: check `source_table` of `{}`; a view cannot be copied",
                wanted.table.name
            )
        })?;
        ensure!(
            source.is_logged,
            "{replica} is unlogged\nhelp: run `ALTER TABLE {} SET LOGGED`",
            source.sql_name()
        );
        if !source.may_read {
            let (user, schema) = (user(client)?, identifier(schema));
            bail!(
                "{replica} may not be read\nhelp: run `GRANT USAGE ON SCHEMA {schema} TO {user}; GRANT SELECT ON {} TO {user}`",
                source.sql_name()
            );
        }
        if source.hides_rows {
            bail!(
                "row-level security hides rows of {replica}\nhelp: run `ALTER ROLE {} BYPASSRLS`",
                user(client)?
            );
        }
        let copy = copies.push_mut(Copy::of(wanted, source)?);
        let leaves = catalog::leaves(client, source)?;
        check_key(copy, &leaves, wanted)?;
        copy.partitions.extend(leaves.into_iter().filter(|_| source.is_partitioned));
    }
    let published = publish(client, subscription, &copies)?;
    for (copy, wanted) in copies.iter_mut().zip(&subscription.tables) {
        let membership =
            published.iter().find(|it| it.oid == copy.source.oid).map(|it| &it.membership);
        let columns = copy.columns.iter().map(|(it, at)| {
            (it.number, &it.altered_by, &it.base, &wanted.table.columns[*at].member.kind)
        });
        let shape = serde_json::json!([copy.source.oid, membership, columns.collect::<Vec<_>>()]);
        copy.shape = format!("{:016x}", content_hash(shape.to_string().as_bytes()));
    }
    Ok(copies)
}

impl Copy {
    pub fn partition_files(&self) -> BTreeMap<u32, u32> {
        self.partitions.iter().map(|it| (it.oid, it.file)).collect()
    }

    /// Whether the log has all that has happened to the table since.
    pub fn continues(&self, state: &ReplicaState) -> bool {
        let files = self.partition_files();
        state.shape == self.shape
            && state.partitions.iter().all(|(oid, file)| files.get(oid) == Some(file))
            && self
                .partitions
                .iter()
                .all(|it| it.is_born_attached || state.partitions.contains_key(&it.oid))
    }

    fn of(wanted: &Wanted, source: &SourceTable) -> Result<Self> {
        let (table, replica) = (&wanted.table, wanted.replica());
        let (mut columns, mut missing) = (Vec::new(), Vec::new());
        for (at, column) in
            table.columns.iter().enumerate().filter(|(_, it)| it.generated.is_none())
        {
            let (member, name) = (std::slice::from_ref(&column.member), &column.member.name);
            let exact = source.columns.iter().find(|it| it.name == *name);
            match exact.or_else(|| {
                source.columns.iter().find(|it| Member::find(member, &it.name).is_some())
            }) {
                Some(found) if found.is_generated => bail!(
                    "`{name}` is generated in {replica}, so its log lacks it\n\
                     help: leave it out of `{}`, or declare it GENERATED ALWAYS AS (…) there too",
                    table.name
                ),
                Some(found) => columns.push((found.clone(), at)),
                // It was dropped there. Here, it may still be read.
                None if wanted.state.is_some() && !table.key.contains(&at) => {
                    missing.push(name.clone())
                }
                None => bail!(
                    "{replica} has no column `{name}`\nhelp: check the columns of `{}`",
                    table.name
                ),
            }
        }
        Ok(Copy {
            source: source.clone(),
            columns,
            shape: String::new(),
            partitions: Vec::new(),
            missing,
        })
    }
}

fn publish(
    client: &mut Client,
    subscription: &Subscription,
    copies: &[Copy],
) -> Result<Vec<Published>> {
    let (name, quoted) =
        (literal(&subscription.publication), identifier(&subscription.publication));
    let query = format!(
        "SELECT c.oid::bigint, concat(p.oid, '/', r.oid) AS membership,
            NOT (p.pubinsert AND p.pubupdate AND p.pubdelete AND p.pubtruncate)
                OR coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NOT NULL AS is_partial
         FROM pg_publication p JOIN pg_publication_tables t USING (pubname)
         JOIN pg_namespace n ON n.nspname = t.schemaname JOIN pg_class c ON c.relnamespace = n.oid AND c.relname = t.tablename
         LEFT JOIN pg_publication_rel r ON r.prpubid = p.oid AND r.prrelid = c.oid WHERE p.pubname = {name}"
    );
    let mut published: Vec<Published> = client.rows(&query)?;
    let lacking = copies.iter().filter(|copy| published.iter().all(|it| it.oid != copy.source.oid));
    let lacking: BTreeSet<String> =
        lacking.map(|it| format!("ONLY {}", it.source.sql_name())).collect();
    if !lacking.is_empty() {
        let tables = Vec::from_iter(lacking).join(", ");
        let statement = match client
            .text(&format!("SELECT count(*) FROM pg_publication WHERE pubname = {name}"))?
            .as_str()
        {
            "0" => format!(
                "CREATE PUBLICATION {quoted} FOR TABLE {tables} WITH (publish_via_partition_root = true)"
            ),
            _ => format!("ALTER PUBLICATION {quoted} ADD TABLE {tables}"),
        };
        if let Err(error) = client.run(&statement) {
            bail!("cannot publish its tables: {error}\nhelp: as their owner, run `{statement}`");
        }
        published = client.rows(&query)?;
    }
    for Copy { source, .. } in copies {
        ensure!(
            published.iter().any(|it| it.oid == source.oid && !it.is_partial),
            "the publication {quoted} does not give every change to {}\n\
             help: it must publish every kind of change, with publish_via_partition_root, and with no WHERE or list of columns",
            source.sql_name()
        );
    }
    Ok(published)
}
