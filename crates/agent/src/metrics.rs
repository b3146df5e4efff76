use std::sync::atomic::AtomicU64;

use penstock_wire::Receipt;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;

use crate::SECOND;

/// A table's name has nothing that needs escaping.
type Labels = [(&'static str, String); 1];
type Level = Gauge<f64, AtomicU64>;

const COUNTERS: [(&str, &str); 5] = [
    ("bytes_sent", "Bytes that were acknowledged, before compression"),
    ("events_accepted", "Records that were stored"),
    ("events_rejected", "Records that went to the table's rejects"),
    ("events_duplicate", "Records that had been received before"),
    ("send_failures", "Attempts in which no address took a bundle"),
];
const GAUGES: [(&str, &str); 4] = [
    ("files", "Files that are followed"),
    ("backlog_bytes", "Bytes that were unsent at the last scan"),
    ("files_failing", "Files that cannot be read, or are refused"),
    ("sent_through_seconds", "All that was written before this Unix time is acknowledged"),
];

#[derive(Default)]
pub struct Metrics {
    counters: [Family<Labels, Counter>; 5],
    gauges: [Family<Labels, Level>; 4],
}

pub(crate) struct TableMetrics {
    sent: [Counter; 4],
    pub failures: Counter,
    gauges: [Level; 4],
}

impl Metrics {
    pub(crate) fn of(&self, table: &str) -> TableMetrics {
        let labels = [("table", table.into())];
        let [sent @ .., failures] =
            self.counters.each_ref().map(|it| it.get_or_create_owned(&labels));
        TableMetrics {
            sent,
            failures,
            gauges: self.gauges.each_ref().map(|it| it.get_or_create_owned(&labels)),
        }
    }

    /// As OpenMetrics.
    pub fn text(&self) -> String {
        let (mut registry, mut text) = (Registry::with_prefix("penstock_agent"), String::new());
        COUNTERS
            .iter()
            .zip(&self.counters)
            .for_each(|((name, help), it)| registry.register(*name, *help, it.clone()));
        GAUGES
            .iter()
            .zip(&self.gauges)
            .for_each(|((name, help), it)| registry.register(*name, *help, it.clone()));
        encode(&mut text, &registry).expect("writing to memory");
        text
    }
}

impl TableMetrics {
    pub fn count(&self, receipt: &Receipt, bytes: u64) {
        for (counter, count) in
            self.sent.iter().zip([bytes, receipt.accepted, receipt.rejected, receipt.duplicate])
        {
            counter.inc_by(count);
        }
    }

    pub fn set(&self, (files, backlog): (usize, u64), failing: usize, through: Option<i64>) {
        let values = [
            files as f64,
            backlog as f64,
            failing as f64,
            through.unwrap_or(0) as f64 / SECOND as f64,
        ];
        for (gauge, value) in self.gauges.iter().zip(values) {
            gauge.set(value);
        }
    }
}
