use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::lock;

#[derive(Default)]
pub(crate) struct Metrics {
    tables: Mutex<BTreeMap<String, Counts>>,
    pub failures: Counter,
    pub spool_bytes: Gauge,
}

/// The records of one table that were received, delivered and set aside. They are read together,
/// so that they always add up.
#[derive(Clone, Default)]
pub(crate) struct Counts(Arc<Mutex<[u64; 3]>>);

impl Counts {
    pub fn receive(&self, records: u64) {
        lock(&self.0)[0] += records;
    }

    pub fn deliver(&self, records: u64) {
        lock(&self.0)[1] += records;
    }

    pub fn set_aside(&self, records: u64) {
        lock(&self.0)[2] += records;
    }
}

impl Metrics {
    pub fn of(&self, table: &str) -> Counts {
        lock(&self.tables).entry(table.into()).or_default().clone()
    }

    pub fn text(&self) -> String {
        type Labels = [(&'static str, String); 1];
        let [received, delivered, refused] = [(); 3].map(|()| Family::<Labels, Counter>::default());
        let spooled = Family::<Labels, Gauge>::default();
        for (table, counts) in &*lock(&self.tables) {
            // A table's name has nothing that needs escaping.
            let (labels, counts) = ([("table", table.clone())], *lock(&counts.0));
            for (family, count) in [&received, &delivered, &refused].into_iter().zip(counts) {
                family.get_or_create(&labels).inc_by(count);
            }
            spooled.get_or_create(&labels).set((counts[0] - counts[1]) as i64);
        }
        let (mut registry, mut text) = (Registry::with_prefix("penstock_relay"), String::new());
        registry.register(
            "events_received",
            "Records that were acknowledged, or in the spool at the start",
            received,
        );
        registry.register("events_delivered", "Records that upstream has acknowledged", delivered);
        registry.register(
            "events_spooled",
            "Records that were received and are not delivered",
            spooled,
        );
        registry.register(
            "events_refused",
            "Spooled records that upstream will never take, which are set aside",
            refused,
        );
        registry.register(
            "spool_bytes",
            "What waits in the spool, compressed",
            self.spool_bytes.clone(),
        );
        registry.register(
            "delivery_failures",
            "Attempts that upstream did not acknowledge",
            self.failures.clone(),
        );
        encode(&mut text, &registry).expect("writing to memory");
        text
    }
}
