//! The time that closing and expiry go by. A clock that has jumped ahead would publish unfinished
//! intervals and delete rows that are not old, so it is not believed until someone says so.

use std::sync::{Arc, Mutex};

use penstock_store::threads::lock;
use penstock_timeline::{Clock, DAY, Instant, SECOND};
use serde::{Deserialize, Serialize};

use crate::local::LocalState;

/// Within one process, whose own count of elapsed time shows a jump.
const MAX_JUMP: i64 = 3 * DAY;
/// Between processes, a jump looks just like a long rest.
const MAX_REST: i64 = 200 * DAY;
const NOTE_EVERY: i64 = 10 * SECOND;
const FILE: &str = "clock.json";

pub(crate) struct Timekeeper {
    clock: Arc<dyn Clock>,
    /// Where a writer notes the time for the next process.
    notes_in: Option<LocalState>,
    belief: Mutex<Belief>,
    /// By when the last writer had stopped, and the elapsed time at which this one started.
    outage: Option<(Instant, i64)>,
}

struct Belief {
    /// The latest time that was believed, less the elapsed time then.
    origin: Option<Instant>,
    tolerance: i64,
    noted: Option<Note>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Note {
    format: u32,
    believed: Instant,
    /// A jump has been seen, so a restart must not take it for a rest.
    is_paused: bool,
}

pub(crate) struct Reading {
    pub now: Instant,
    /// Why `now` is not the clock's.
    pub pause: Option<String>,
}

impl Timekeeper {
    pub fn new(clock: Arc<dyn Clock>, local: &LocalState, writes: bool) -> Self {
        let note = fs_err::read(local.folder.join(FILE)).ok();
        let noted: Option<Note> = note.and_then(|it| serde_json::from_slice(&it).ok());
        let origin = noted.map(|note| note.believed - clock.elapsed());
        let tolerance = if noted.is_some_and(|note| note.is_paused) { MAX_JUMP } else { MAX_REST };
        let belief = Mutex::new(Belief { origin, tolerance, noted });
        let outage = noted.map(|note| (note.believed + NOTE_EVERY, clock.elapsed()));
        Timekeeper { clock, notes_in: writes.then(|| local.clone()), belief, outage }
    }

    pub fn read(&self) -> Reading {
        let mut belief = lock(&self.belief);
        let (now, elapsed) = (self.clock.now(), self.clock.elapsed());
        if let Some(expected) = belief.origin.map(|origin| origin + elapsed)
            && now - expected > belief.tolerance
        {
            let pause = format!(
                "the clock is {} days ahead of the time that was last seen here, so closing and \
                 expiry do not follow it; if it is right, run `penstock run --trust-clock`",
                (now - expected) / DAY
            );
            self.note(&mut belief, expected, true);
            return Reading { now: expected, pause: Some(pause) };
        }
        // A clock that was set back may be set right again.
        (belief.origin, belief.tolerance) = (belief.origin.max(Some(now - elapsed)), MAX_JUMP);
        self.note(&mut belief, now, false);
        Reading { now, pause: None }
    }

    fn note(&self, belief: &mut Belief, believed: Instant, is_paused: bool) {
        let is_news = belief
            .noted
            .is_none_or(|it| it.is_paused != is_paused || it.believed < believed - NOTE_EVERY);
        if let Some(local) = self.notes_in.as_ref().filter(|_| is_news) {
            let note =
                serde_json::json!(belief.noted.insert(Note { format: 1, believed, is_paused }))
                    .to_string();
            // A project in a read-only folder can still be run.
            let (path, draft) = (local.folder.join(FILE), local.folder.join("clock.tmp"));
            let _ = local
                .create()
                .and_then(|()| fs_err::write(&draft, note))
                .and_then(|()| fs_err::rename(draft, path));
        }
    }

    /// For the first `grace` of this process: the time as if there had been no outage before it.
    pub fn without_outage(&self, grace: i64) -> Option<Instant> {
        let (stopped_by, started) = self.outage?;
        let uptime = self.clock.elapsed() - started;
        (uptime < grace).then_some(stopped_by + uptime)
    }

    pub fn trust(&self) {
        *lock(&self.belief) = Belief { origin: None, tolerance: MAX_JUMP, noted: None };
    }
}
