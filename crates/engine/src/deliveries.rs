//! Keeps each sink equal to its view.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result};
use penstock_project::Name;
use penstock_query::conform;
use penstock_sinks::{Cursor, Source};
use penstock_store::threads::lock;

use crate::state::Place;
use crate::troubles::Job;
use crate::{Caller, Engine};

const CHECK: Duration = Duration::from_millis(100);

/// Each sink has one deliverer at a time, even across a change of definitions.
pub(crate) type Deliverers = Mutex<HashMap<String, Arc<Mutex<()>>>>;

/// What a command delivered to one sink.
pub struct SinkRun {
    pub label: String,
    /// The rows, if anything was due.
    pub delivered: Result<Option<u64>>,
}

fn label(sink: &str) -> String {
    format!("the sink `{sink}`")
}

impl Engine {
    /// Side by side, so that one which hangs holds no other back.
    pub(crate) fn deliver_all(&self) -> Result<Vec<SinkRun>> {
        std::thread::scope(|scope| {
            let start = |sink| {
                let work = move || SinkRun {
                    label: label(sink),
                    delivered: self.deliver(sink, &mut None),
                };
                Caller::thread().spawn_scoped(scope, work)
            };
            let threads = self.settings().sinks.keys().map(String::as_str).map(start);
            let threads = threads.collect::<Result<Vec<_>, _>>()?;
            threads.into_iter().map(|it| it.join().ok().context("a delivery crashed")).collect()
        })
    }

    /// Nothing waits for these threads, as a destination can hang for minutes.
    pub(crate) fn start_deliveries(self: &Arc<Self>) -> Result<()> {
        for sink in self.settings().sinks.keys() {
            let (engine, sink) = (self.clone(), sink.clone());
            Caller::spawn(move || {
                let (name, mut known) = (Name::new(None, &sink), None);
                while let Some(writer) =
                    engine.writer.as_ref().filter(|_| !engine.winding_down.is_cancelled())
                {
                    if !writer.troubles.is_backing_off(&name, Job::Deliver) {
                        let _ = engine.deliver(&sink, &mut known);
                    }
                    std::thread::sleep(CHECK);
                }
            })?;
        }
        Ok(())
    }

    pub(crate) fn sink_troubles(&self) -> impl Iterator<Item = String> {
        self.settings().sinks.keys().filter_map(|sink| {
            let error =
                self.writer.as_ref()?.troubles.error(&Name::new(None, sink), Job::Deliver)?;
            Some(format!("{} fails: {error}", label(sink)))
        })
    }

    /// If nothing has changed since the `known` cursor, the destination is not asked.
    fn deliver(&self, sink: &str, known: &mut Option<Cursor>) -> Result<Option<u64>> {
        let (writer, name) = (self.writer()?, self.settings().sinks[sink].view());
        let deliverer = lock(&writer.custody.deliverers).entry(sink.into()).or_default().clone();
        let _alone = lock(&deliverer);
        // The next engine may have delivered a later version meanwhile.
        let session = self.session.until(&self.winding_down);
        session.check_stop()?;
        let at = self.views.iter().position(|it| it.name == name).context("no such view")?;
        let (snapshot, clock) = (writer.latest(Place::Derived(at)), &session.lake.clock);
        let interval = snapshot.spec.time.as_ref().and(self.views[at].time).map(|it| it.interval);
        let source = Source { name: &name, snapshot: &snapshot, interval };
        let is_due = |cursor: &Cursor| cursor.next(source, clock.now()).is_some();
        if snapshot.version.is_none() || !known.as_ref().is_none_or(is_due) {
            return Ok(None);
        }
        *known = None;
        writer.troubles.attempt(&Name::new(None, sink), Job::Deliver, || {
            let started = self.stopwatch();
            let opened = penstock_sinks::open(sink, self.settings(), &self.project.root, source);
            let mut destination =
                opened.inspect_err(|it| self.note_delivery(sink, &started, None, Err(it)))?;
            let (mut cursor, mut total) = (destination.cursor().unwrap_or_default(), None);
            while let Some((range, after)) = cursor.next(source, clock.now()) {
                let (started, mut rows) = (self.stopwatch(), 0);
                let mut replace = || {
                    let plan =
                        penstock_views::published(&snapshot, range, destination.needs_order())?;
                    let mut batches = session.run(&plan, session.full_effort())?.map(|batch| {
                        let batch = conform(&batch?, &snapshot.spec.schema)?;
                        rows += batch.num_rows() as u64;
                        Ok(batch)
                    });
                    destination.replace(range, &mut batches, &after)
                };
                let outcome = replace().map(|()| rows);
                self.note_delivery(
                    sink,
                    &started,
                    Some((range, after.revision)),
                    outcome.as_ref().copied(),
                );
                *total.get_or_insert(0) += outcome?;
                cursor = after;
            }
            *known = Some(cursor);
            Ok(total)
        })
    }
}
