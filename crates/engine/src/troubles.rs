//! The background jobs that have failed, and when each is tried again.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use penstock_project::Name;
use penstock_query::Stop;
use penstock_store::threads::lock;
use penstock_timeline::{Clock, MILLISECOND, MINUTE, SECOND};

/// A job that keeps failing gets at most one part in this many of the time.
const DUTY: i64 = 4;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Job {
    Flush,
    Load,
    /// Reading a topic or a database.
    Follow,
    Refresh,
    /// Running a script again on the intervals that it has failed for.
    Script,
    Housekeeping,
    /// Goes by a sink's name.
    Deliver,
}

impl Job {
    pub fn name(self) -> &'static str {
        match self {
            Job::Flush => "flush",
            Job::Load => "load",
            Job::Follow => "read",
            Job::Refresh => "refresh",
            Job::Script => "script",
            Job::Housekeeping => "housekeeping",
            Job::Deliver => "delivery",
        }
    }

    /// The first and the longest. A script may be costly, or act on the world.
    fn delays(self) -> (i64, i64) {
        match self {
            Job::Script => (5 * SECOND, 30 * MINUTE),
            Job::Follow | Job::Deliver => (250 * MILLISECOND, 5 * SECOND),
            _ => (250 * MILLISECOND, 30 * SECOND),
        }
    }
}

pub(crate) struct Troubles {
    clock: Arc<dyn Clock>,
    /// A job that is given up for this has not failed.
    winding_down: Stop,
    failing: Mutex<BTreeMap<(Name, Job), Trouble>>,
}

struct Trouble {
    error: String,
    delay: i64,
    retry_at: i64,
}

impl Troubles {
    pub fn new(clock: Arc<dyn Clock>, winding_down: Stop) -> Self {
        Troubles { clock, winding_down, failing: Mutex::default() }
    }

    pub fn is_backing_off(&self, relation: &Name, job: Job) -> bool {
        lock(&self.failing)
            .get(&(relation.clone(), job))
            .is_some_and(|it| self.clock.elapsed() < it.retry_at)
    }

    /// Runs a job, and remembers whether it failed.
    pub fn attempt<T>(
        &self,
        relation: &Name,
        job: Job,
        work: impl FnOnce() -> anyhow::Result<T>,
    ) -> anyhow::Result<T> {
        let (started, outcome) = (self.clock.elapsed(), work());
        let (mut failing, key, now) =
            (lock(&self.failing), (relation.clone(), job), self.clock.elapsed());
        match (&outcome, failing.remove(&key)) {
            (Ok(_), None) => {}
            (Err(_), _) if self.winding_down.is_cancelled() => {}
            (Ok(_), Some(_)) => tracing::info!(%relation, job = job.name(), "works again"),
            (Err(error), earlier) => {
                let (first, longest) = job.delays();
                let delay = earlier.map_or(first, |it| longest.min(2 * it.delay));
                let (error, pause) = (format!("{error:#}"), delay.max(DUTY * (now - started)));
                tracing::error!(%relation, job = job.name(), error, retry_in_ms = pause / MILLISECOND, "failed");
                failing.insert(key, Trouble { error, delay, retry_at: now + pause });
            }
        }
        outcome
    }

    /// For a job that runs for long, and says how it is going. The same error is logged once.
    pub fn note(&self, relation: &Name, job: Job, error: Option<String>) {
        if let Some(same) = lock(&self.failing)
            .get_mut(&(relation.clone(), job))
            .filter(|it| Some(&it.error) == error.as_ref())
        {
            same.retry_at = self.clock.elapsed() + job.delays().1;
            return;
        }
        let _ =
            self.attempt(relation, job, || error.map_or(Ok(()), |it| Err(anyhow::Error::msg(it))));
    }

    /// So that its jobs are tried again at once.
    pub fn forget(&self, relation: &Name) {
        lock(&self.failing).retain(|(name, _), _| name != relation);
    }

    pub fn error(&self, relation: &Name, job: Job) -> Option<String> {
        Some(lock(&self.failing).get(&(relation.clone(), job))?.error.clone())
    }

    /// Each relation whose `job` fails, in words.
    pub fn describe(&self, job: Job) -> Vec<String> {
        let failing = lock(&self.failing);
        let of_job = failing.iter().filter(|((_, failed), _)| *failed == job);
        of_job
            .map(|((name, _), it)| format!("the {} of {name} fails: {}", job.name(), it.error))
            .collect()
    }
}
