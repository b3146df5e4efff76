//! Reads tables as they were at one position of the log.

use anyhow::Result;
use penstock_decode::Operation;
use penstock_store::ReplicaState;
use pg_walstream::parse_lsn;

use crate::client::{Client, identifier};
use crate::feed::Outlet;
use crate::lines::{self, Field};
use crate::setup::Copy;
use crate::{Event, Subscription, slot};

const PIECE_BYTES: usize = 2 << 20;

/// A temporary slot gives the position. The lasting one is older, so it has all that follows.
pub(crate) fn take(
    client: &mut Client,
    subscription: &mut Subscription,
    copies: &[Copy],
    stream: &str,
    outlet: &Outlet,
) -> Result<()> {
    let slot = format!("penstock_snapshot_{}", uuid::Uuid::new_v4().simple());
    client.run("BEGIN READ ONLY ISOLATION LEVEL REPEATABLE READ")?;
    let made = client
        .run(&format!("CREATE_REPLICATION_SLOT {slot} TEMPORARY LOGICAL pgoutput USE_SNAPSHOT"))
        .map_err(slot::not_made)?;
    let next = parse_lsn(&made.get_value(0, 1).unwrap_or_default())?;
    let time =
        client.text("SELECT (extract(epoch FROM clock_timestamp()) * 1000000)::bigint")?.parse()?;
    for (at, (copy, wanted)) in copies
        .iter()
        .zip(&mut subscription.tables)
        .enumerate()
        .filter(|(_, it)| it.1.is_copied_again)
    {
        let columns: Vec<String> =
            copy.columns.iter().map(|(it, _)| identifier(&it.name)).collect();
        let (only, oid) = (if copy.source.is_partitioned { "" } else { "ONLY" }, copy.source.oid);
        client.run(&format!(
            "DECLARE copied NO SCROLL CURSOR FOR SELECT {} FROM {only} {}",
            columns.join(", "),
            copy.source.sql_name()
        ))?;
        // To an older snapshot, a table that has been written anew looks empty.
        let rewritten = format!(
            "SELECT count(*) FROM pg_class WHERE relfilenode <> pg_relation_filenode(oid) \
             AND (oid = {oid} OR oid IN (SELECT relid FROM pg_partition_tree({oid}::regclass)))"
        );
        if client.text(&rewritten)? != "0" {
            break;
        }
        let state = ReplicaState {
            stream: stream.into(),
            shape: copy.shape.clone(),
            next,
            partitions: copy.partition_files(),
            has_gone_back: false,
        };
        outlet.send(Event::Snapshot(at, state.clone()))?;
        let fields: Vec<Field> =
            copy.columns.iter().map(|(it, at)| Field::new(it, &wanted.table, *at)).collect();
        let mut start = Vec::new();
        lines::begin(&mut start, Operation::Read, &[], time);
        let mut count = 16;
        while let rows = client.run(&format!("FETCH {count} FROM copied"))?
            && rows.ntuples() > 0
        {
            let mut out = Vec::with_capacity(PIECE_BYTES);
            for row in 0..rows.ntuples() {
                out.extend_from_slice(&start);
                fields
                    .iter()
                    .zip(0..)
                    .for_each(|(field, at)| field.write(rows.get_bytes(row, at), &mut out));
                lines::end(&mut out);
            }
            count = (count * PIECE_BYTES / out.len()).clamp(1, 4 * count);
            outlet.send(Event::Rows(out))?;
        }
        client.run("CLOSE copied")?;
        outlet.send(Event::SnapshotEnd)?;
        (wanted.state, wanted.is_copied_again) = (Some(state), false);
    }
    client.run("COMMIT")?;
    client.run(&format!("DROP_REPLICATION_SLOT {slot}")).map(drop)
}
