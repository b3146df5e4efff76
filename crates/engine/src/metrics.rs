//! Counts since the process started, and gauges of the moment, as OpenMetrics text.

use std::sync::atomic::AtomicU64;

use anyhow::Result;
use penstock_project::Name;
use penstock_timeline::SECOND;
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use crate::{Engine, SenderState};

/// Values are names of relations and audits, or our own words, so none needs escaping.
type Labels = Vec<(&'static str, String)>;
type Counters = Family<Labels, Counter>;
type Gauges = Family<Labels, Gauge<f64, AtomicU64>>;

const EVENTS: [(&str, &str); 4] = [
    ("events_received", "Records that were acknowledged or loaded: the sum of the next three"),
    ("events_accepted", "Records that were stored"),
    ("events_rejected", "Records that went to the table's rejects"),
    ("events_duplicate", "Records that had been received before"),
];

pub struct Metrics {
    events: [Counters; 4],
    refusals: Counters,
    refreshes: Counters,
    restatements: Counters,
    audit_failures: Counters,
    late_events: Counters,
    queries: Counters,
    topic_lag: Gauges,
    query_seconds: Histogram,
    pub(crate) flush_seconds: Histogram,
}

impl Default for Metrics {
    fn default() -> Self {
        let (events, refusals, refreshes, restatements, audit_failures, late_events, queries) =
            Default::default();
        let [query_seconds, flush_seconds] =
            [(); 2].map(|()| Histogram::new(exponential_buckets(0.001, 4.0, 9)));
        Metrics {
            events,
            refusals,
            refreshes,
            restatements,
            audit_failures,
            late_events,
            queries,
            topic_lag: Gauges::default(),
            query_seconds,
            flush_seconds,
        }
    }
}

pub(crate) struct EventCounters([Counter; 4]);

impl EventCounters {
    pub fn add(&self, accepted: u64, rejected: u64, duplicate: u64) {
        let counts = [accepted + rejected + duplicate, accepted, rejected, duplicate];
        for (counter, count) in self.0.iter().zip(counts) {
            counter.inc_by(count);
        }
    }
}

impl Metrics {
    pub(crate) fn events_of(&self, table: &Name) -> EventCounters {
        let labels = vec![("table", table.to_string())];
        EventCounters(self.events.each_ref().map(|family| family.get_or_create(&labels).clone()))
    }

    pub fn count_refusal(&self, code: &'static str) {
        self.refusals.get_or_create(&vec![("code", code.into())]).inc();
    }

    pub(crate) fn count_refresh(&self, view: &Name, succeeded: bool, restated: bool) {
        let view = ("view", view.to_string());
        let outcome = ("outcome", if succeeded { "ok" } else { "failed" }.into());
        self.refreshes.get_or_create(&vec![view.clone(), outcome]).inc();
        self.restatements.get_or_create(&vec![view]).inc_by(restated.into());
    }

    pub(crate) fn count_audit_failure(&self, view: &Name, audit: &str) {
        self.audit_failures
            .get_or_create(&vec![("view", view.to_string()), ("audit", audit.into())])
            .inc();
    }

    pub(crate) fn count_late(&self, view: &Name, events: u64) {
        self.late_events.get_or_create(&vec![("view", view.to_string())]).inc_by(events);
    }

    pub(crate) fn set_topic_lag(&self, table: &Name, offsets: u64) {
        self.topic_lag.get_or_create(&vec![("table", table.to_string())]).set(offsets as f64);
    }

    pub(crate) fn count_query(&self, outcome: &'static str, seconds: f64) {
        self.queries.get_or_create(&vec![("outcome", outcome.into())]).inc();
        self.query_seconds.observe(seconds);
    }
}

impl Engine {
    pub fn metrics(&self) -> Result<&Metrics> {
        Ok(&self.writer()?.custody.metrics)
    }

    pub fn metrics_text(&self) -> Result<String> {
        let (metrics, mut registry) = (self.metrics()?, Registry::with_prefix("penstock"));
        let counters = [
            (("requests_refused", "Requests that got an error"), &metrics.refusals),
            (("refreshes", "Refreshes that computed rows or failed"), &metrics.refreshes),
            (("restatements", "Refreshes that published an interval again"), &metrics.restatements),
            (
                ("audit_failures", "Refreshes in which an audit did not pass"),
                &metrics.audit_failures,
            ),
            (
                ("late_events", "Events that `final_after` or `rebuild_from` kept out of a view"),
                &metrics.late_events,
            ),
            (("queries", "Queries that have ended"), &metrics.queries),
        ];
        for ((name, help), family) in EVENTS.into_iter().zip(&metrics.events).chain(counters) {
            registry.register(name, help, family.clone());
        }
        registry.register(
            "query_duration_seconds",
            "Until a query's last row",
            metrics.query_seconds.clone(),
        );

        registry.register(
            "flush_seconds",
            "A flush with its commit",
            metrics.flush_seconds.clone(),
        );

        registry.register(
            "topic_lag",
            "Offsets of a table's topic that are not read yet",
            metrics.topic_lag.clone(),
        );

        let mut gauges = |name, help| {
            let family = Gauges::default();
            registry.register(name, help, family.clone());
            move |labels: Labels, value: f64| family.get_or_create(&labels).set(value)
        };
        let lag =
            gauges("lag_seconds", "How long ago the time is that a relation is complete through");
        let held_back = gauges("held_back", "1 while closed data is missing, stale or failed");
        let unflushed = gauges("unflushed_bytes", "Memory of the events that wait for a flush");
        let paused = gauges("clock_paused", "1 while closing and expiry do not follow the clock");
        let senders = gauges("senders", "Agents, relays and topics that say how current they are");
        let status = self.status()?;
        for relation in status.relations {
            let states = [
                ("current", SenderState::Current),
                ("behind", SenderState::Behind),
                ("timed_out", SenderState::TimedOut),
            ];
            for (word, state) in states.into_iter().filter(|_| !relation.senders.is_empty()) {
                let count = relation.senders.iter().filter(|it| it.state == state).count();
                senders(
                    vec![("table", relation.name.clone()), ("state", word.into())],
                    count as f64,
                );
            }
            let labels = vec![("relation", relation.name)];
            if let Some(through) = relation.complete_through {
                lag(labels.clone(), (status.now.0 - through.0) as f64 / SECOND as f64);
            }
            held_back(labels, f64::from(u8::from(!relation.is_current)));
        }
        for (table, slot) in self.project.definitions.tables.iter().zip(&self.writer()?.tables) {
            let bytes = slot.intake.backlog().map_or(0, |backlog| backlog.bytes);
            unflushed(vec![("table", table.name.to_string())], bytes as f64);
        }
        paused(Vec::new(), f64::from(u8::from(self.timekeeper.read().pause.is_some())));
        let mut text = String::new();
        encode(&mut text, &registry)?;
        Ok(text)
    }
}
