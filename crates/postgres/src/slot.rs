//! The replication slot, which keeps the part of the log that the lake lacks.

use std::time::{Duration, Instant};

use anyhow::{Error, Result, anyhow, bail, ensure};
use pg_walstream::parse_lsn;
use serde::Deserialize;

use crate::client::{Client, literal};
use crate::feed::Outlet;
use crate::{Event, Subscription};

/// A wait for other transactions is reported after this long.
const USUAL_WAIT: Duration = Duration::from_secs(1);

#[derive(Deserialize)]
struct Slot {
    confirmed: Option<String>,
    is_lost: bool,
    is_ours: bool,
}

/// Makes sure that it has all the changes that each table lacks.
pub(crate) fn check(
    client: &mut Client,
    subscription: &Subscription,
    stream: &str,
    outlet: &Outlet,
) -> Result<()> {
    let (slot, name) = (&subscription.slot, literal(&subscription.slot));
    let found: Option<Slot> = client
        .rows(&format!(
            "SELECT confirmed_flush_lsn AS confirmed, wal_status IS NOT DISTINCT FROM 'lost' AS is_lost,
                coalesce(plugin = 'pgoutput' AND database = current_database(), false) AS is_ours
             FROM pg_replication_slots WHERE slot_name = {name}"
        ))?
        .pop();
    ensure!(
        found.as_ref().is_none_or(|it| it.is_ours),
        "the slot {slot} is used for something else\nhelp: set another `slot`"
    );
    let confirmed = found.as_ref().filter(|it| !it.is_lost).and_then(|it| it.confirmed.as_deref());
    let (confirmed, end, mut behind) =
        (confirmed.map(parse_lsn).transpose()?, client.log_end()?, Vec::new());
    for (at, wanted) in subscription.tables.iter().enumerate().filter(|(_, it)| !it.is_copied_again)
    {
        let why = match (&wanted.state, confirmed) {
            (None, _) => continue,
            (Some(state), _) if state.stream != stream => {
                "it was copied from another database or slot".into()
            }
            (_, None) => format!("the slot {slot} is lost"),
            (Some(state), _) if state.next > end || state.has_gone_back => {
                outlet.send(Event::GoneBack(at))?;
                "the database has gone back to an earlier state".into()
            }
            (Some(state), Some(confirmed)) if state.next < confirmed => {
                format!("the slot {slot} has moved past it")
            }
            _ => continue,
        };
        behind.push((wanted, why));
    }
    if let Some((first, why)) = behind.first() {
        let is_alone = behind.len() == 1 && subscription.tables.len() > 1;
        let (table, source) = (first.table.name.to_string(), &first.replica().source);
        bail!(
            "`{table}` may have missed changes: {why}\nhelp: take a new snapshot with `penstock run --resnapshot {}`",
            if is_alone { &table } else { source }
        );
    }
    if confirmed.is_none() {
        await_transactions(client, outlet)?;
        found
            .map(|_| client.run(&format!("SELECT pg_drop_replication_slot({name})")))
            .transpose()?;
        client
            .run(&format!("SELECT pg_create_logical_replication_slot({name}, 'pgoutput')"))
            .map_err(not_made)?;
    }
    Ok(())
}

pub(crate) fn not_made(error: Error) -> Error {
    const NO_ROOM: &str = "SQLSTATE 53400";
    let help = if error.to_string().contains(NO_ROOM) {
        "\nhelp: max_replication_slots must leave room for two"
    } else {
        ""
    };
    anyhow!("cannot make a replication slot: {error}{help}")
}

/// Making a slot waits for the transactions that are writing, and would not say so.
pub(crate) fn await_transactions(client: &mut Client, outlet: &Outlet) -> Result<()> {
    const WRITING: &str = "FROM pg_locks WHERE locktype = 'transactionid' AND granted";
    let open = literal(
        &client
            .text(&format!("SELECT coalesce(array_agg(transactionid::text), '{{}}') {WRITING}"))?,
    );
    let left = format!(
        "SELECT string_agg(DISTINCT coalesce(pid::text, 'prepared'), ', ') {WRITING} AND transactionid::text = ANY ({open}::text[])"
    );
    let (started, mut told) = (Instant::now(), String::new());
    while let processes = client.text(&left)?
        && !processes.is_empty()
    {
        outlet.check_reader()?;
        if started.elapsed() > USUAL_WAIT && processes != told {
            outlet.send(Event::Waiting(format!(
                "waiting for open transactions to end (pid {processes})"
            )))?;
            told = processes;
        }
        std::thread::sleep(USUAL_WAIT / 20);
    }
    Ok(())
}
