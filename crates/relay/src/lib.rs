//! The forwarding tier: takes what a server would, and passes it on by table.

mod metrics;
mod records;
mod route;
mod settings;
mod spool;
mod topics;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use bytes::Bytes;
use penstock_wire::{Parcel, Receipt, Undelivered, bundle, table_name};

use metrics::Metrics;
use route::Routes;
pub use settings::Settings;
use spool::Spool;

pub struct Relay {
    name: String,
    routes: Routes,
    spool: Option<Spool>,
    metrics: Metrics,
    is_stopping: AtomicBool,
}

/// Parcels for one table.
pub enum Load {
    Packed(Bytes),
    Parcels(Vec<Parcel>),
}

impl Load {
    fn unpack(&self) -> Result<Vec<Parcel>, Undelivered> {
        match self {
            Load::Packed(packed) => bundle::unpack(packed).map_err(|why| match why {
                bundle::Error::TooLarge => Undelivered::refused(413, "too_large", why),
                bundle::Error::Unreadable(_) => Undelivered::refused(400, "invalid", why),
            }),
            Load::Parcels(parcels) => Ok(parcels.clone()),
        }
    }
}

impl Relay {
    /// Starts to deliver what its spool holds, and to read its topics.
    pub fn start(settings: &Settings) -> Result<Arc<Self>> {
        let (name, routes, metrics) = (settings.name(), Routes::new(settings)?, Metrics::default());
        let spool =
            settings.spool.as_ref().map(|folder| Spool::open(folder, settings, &routes, &metrics));
        let relay = Arc::new(Relay {
            spool: spool.transpose()?,
            name,
            routes,
            metrics,
            is_stopping: false.into(),
        });
        for source in &settings.sources {
            topics::carry(relay.clone(), settings, source)?;
        }
        Ok(relay)
    }

    /// Blocks until the load is acknowledged upstream, or is durable in the spool.
    pub fn receive(&self, table: &str, load: Load) -> Result<Receipt, Undelivered> {
        let table = table_name(table).map_err(|why| Undelivered::refused(404, "not_found", why))?;
        let route = self.routes.of(&table)?;
        if let Some(spool) = &self.spool {
            return spool.take(&table, route, &load, &self.metrics);
        }
        let outcome = route.deliver(&table, load);
        match &outcome {
            Ok(receipt) => {
                let counts = self.metrics.of(&table);
                counts.receive(receipt.records());
                counts.deliver(receipt.records());
            }
            Err(_) => drop(self.metrics.failures.inc()),
        }
        outcome
    }

    /// As OpenMetrics.
    pub fn metrics_text(&self) -> String {
        self.metrics.text()
    }

    /// What is spooled stays there.
    pub fn stop(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
        self.spool.iter().for_each(Spool::stop);
    }
}

fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
