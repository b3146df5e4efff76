//! How a server's passes share the work. They go one after another, but one that is held up by a
//! long load or refresh is overtaken by the next, which leaves that relation to it.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use penstock_project::Name;
use penstock_store::threads::lock;
use penstock_timeline::{MILLISECOND, SECOND};

const PASS_EVERY: i64 = 500 * MILLISECOND;
const OVERTAKEN_AFTER: i64 = 2 * SECOND;
/// Restating, and looking through files, each take at most one part in this many of the time. So a
/// trickle of changes is dealt with in batches, and new intervals keep closing.
const DUTY: i64 = 4;
const LONGEST_REST: i64 = 30 * SECOND;
/// Replaced files stay until a vacuum, so a keyed table rewrites only about this much a second.
const REWRITTEN_BYTES: u64 = 2 << 20;
const LONGEST_FOLD_REST: i64 = 120 * SECOND;
/// The events a second, for each core, from which on a backfill rests as long as restating does.
const BUSY_EVENTS: f64 = 50_000.0;
/// A request costs about as much as this many of its events.
const EVENTS_PER_REQUEST: u64 = 20;

/// How much ingest there has been, in events.
#[derive(Clone, Default)]
pub(crate) struct Traffic(Arc<AtomicU64>);

impl Traffic {
    pub fn add(&self, events: u64) {
        self.0.fetch_add(events + EVENTS_PER_REQUEST, Ordering::Relaxed);
    }

    pub fn read(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}

/// Times are elapsed ones.
#[derive(Default)]
pub(crate) struct Pacing {
    pub traffic: Traffic,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    next_pass: i64,
    next_backfill: i64,
    has_passed: bool,
    /// Since when each relation has been claimed.
    busy: HashMap<Name, Instant>,
    /// A command gets these next.
    awaited: Vec<Name>,
    /// Until when each table's files are left alone, and under `None` all restatements.
    rests: HashMap<Option<Name>, i64>,
}

/// The right to load or refresh one relation.
pub(crate) struct Claim<'a>(&'a Pacing, Name);

impl Pacing {
    /// Whether a pass should begin now. If so, it must be ended.
    pub fn begin_pass(&self, now: i64) -> bool {
        let mut state = lock(&self.state);
        let is_due = now >= state.next_pass;
        state.next_pass = if is_due { now + OVERTAKEN_AFTER } else { state.next_pass };
        is_due
    }

    /// For a command's pass, which is overtaken like any other. It must be ended.
    pub fn hold_passes(&self, now: i64) {
        lock(&self.state).next_pass = now + OVERTAKEN_AFTER;
    }

    pub fn end_pass(&self, now: i64) {
        let mut state = lock(&self.state);
        state.next_pass = state.next_pass.min(now + PASS_EVERY);
    }

    pub fn is_first_pass(&self) -> bool {
        !std::mem::replace(&mut lock(&self.state).has_passed, true)
    }

    pub fn claim(&self, relation: &Name) -> Option<Claim<'_>> {
        self.take(relation, false)
    }

    fn take(&self, relation: &Name, has_waited: bool) -> Option<Claim<'_>> {
        let mut state = lock(&self.state);
        if state.busy.contains_key(relation) || !has_waited && state.awaited.contains(relation) {
            return None;
        }
        state.busy.insert(relation.clone(), Instant::now());
        Some(Claim(self, relation.clone()))
    }

    /// Whoever has it gives it up soon once the engine winds down.
    pub fn await_claim(&self, relation: &Name) -> Claim<'_> {
        lock(&self.state).awaited.push(relation.clone());
        let claim = loop {
            match self.take(relation, true) {
                Some(claim) => break claim,
                None => std::thread::sleep(Duration::from_millis(5)),
            }
        };
        let awaited = &mut lock(&self.state).awaited;
        awaited.iter().position(|it| it == relation).map(|at| awaited.swap_remove(at));
        claim
    }

    pub fn is_idle(&self) -> bool {
        lock(&self.state).busy.is_empty()
    }

    /// Whether its committer is in a long load or refresh, which nothing else should wait for.
    pub fn is_held_up(&self, relation: &Name) -> bool {
        let claimed_at = lock(&self.state).busy.get(relation).copied();
        claimed_at.is_some_and(|it| it.elapsed().as_micros() as i64 >= OVERTAKEN_AFTER)
    }

    pub fn rest(&self, table: Option<&Name>, worked: i64, now: i64) {
        let mut state = lock(&self.state);
        let until = state.rests.entry(table.cloned()).or_default();
        *until = (now + LONGEST_REST.min((DUTY - 1) * worked)).max(*until);
    }

    pub fn rest_fold(&self, changes: &Name, worked: i64, rewritten: u64, now: i64) {
        let rest = ((DUTY - 1) * worked).max((rewritten / REWRITTEN_BYTES) as i64 * SECOND);
        lock(&self.state).rests.insert(Some(changes.clone()), now + rest.min(LONGEST_FOLD_REST));
    }

    pub fn may_backfill(&self, now: i64) -> bool {
        now >= lock(&self.state).next_backfill
    }

    /// After a step that took `worked`, a backfill rests in proportion to the `traffic` meanwhile.
    /// One that got nowhere waits for the next pass.
    pub fn rest_backfill(&self, worked: Option<i64>, traffic: u64, cores: usize, now: i64) {
        let needed = traffic as f64 / (BUSY_EVENTS * cores as f64) * SECOND as f64;
        let rest = worked.map_or(PASS_EVERY, |worked| (DUTY - 1) * worked.min(needed as i64));
        lock(&self.state).next_backfill = now + rest.min(LONGEST_REST);
    }

    pub fn is_resting(&self, table: Option<&Name>, now: i64) -> bool {
        lock(&self.state).rests.get(&table.cloned()).is_some_and(|until| now < *until)
    }
}

impl Drop for Claim<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).busy.remove(&self.1);
    }
}
