//! `penstock relay`.

use std::time::Duration;

use anyhow::Result;
use penstock_engine::{Host, Stop};
use penstock_relay::{Relay, Settings};
use penstock_server::Door;

use crate::arguments::RelayOptions;
use crate::serve::start_logs;

/// For telling upstream that it has stopped. Nothing is lost without that.
const FAREWELL: Duration = Duration::from_secs(2);

pub fn run(options: RelayOptions, host: &Host) -> Result<()> {
    let mut settings = match &options.config {
        Some(path) => Settings::read(path)?,
        None => Settings::forwarding_to(options.to, options.tls_ca),
    };
    settings.http = options.http.or(settings.http);
    settings.spool = options.spool.or(settings.spool);
    settings.name = options.name.or(settings.name);
    let door = Door::open(&settings.listener(), false, &settings.root)?;
    start_logs(options.log_format, tracing::Level::INFO);
    let relay = Relay::start(&settings)?;
    let mut server = door.relay(relay.clone(), host.threads)?;
    let mut next_signal = server.signals()?;
    tracing::info!(url = server.url, "listening");

    next_signal(&Stop::new());
    tracing::info!("stopping");
    server.drain();
    let (stopped, has_stopped) = std::sync::mpsc::channel::<()>();
    std::thread::spawn(move || (relay.stop(), stopped));
    let _ = has_stopped.recv_timeout(FAREWELL);
    // Its runtime would wait for requests that upstream has not answered.
    std::mem::forget(server);
    tracing::info!("stopped");
    Ok(())
}
