//! Heartbeats, and what `status` makes of them.

use anyhow::Result;
use penstock_engine::{Engine, Parcel};
use penstock_wire::Heartbeat;

use crate::project::{instant, iso, send_parcels};

pub fn heartbeat(engine: &Engine, table: &str, sender: &str, through: &str, flags: &[&str]) {
    let heartbeat = Heartbeat {
        sender: sender.into(),
        through: Some(instant(through)),
        is_catching_up: flags.contains(&"catching-up"),
        has_ended: flags.contains(&"ended"),
        gone: Vec::new(),
    };
    // This thread is inside the runner's executor.
    std::thread::scope(|scope| {
        drop(scope.spawn(|| send_parcels(engine, table, vec![Parcel::Heartbeat(heartbeat)])))
    });
}

/// Of the first table.
pub fn report(engine: &Engine) -> Result<Vec<String>> {
    let table = engine.status()?.relations.remove(0);
    let through = table.complete_through.map(|it| iso(it.0)).unwrap_or("no time".into());
    let why = table.held_back_by.map(|why| format!(": {why}")).unwrap_or_default();
    let senders = table.senders.iter().map(|it| format!("{} {:?}", it.name, it.state));
    Ok([format!("{} through {through}{why}", table.name)].into_iter().chain(senders).collect())
}
