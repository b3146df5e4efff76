//! The agents, relays and topics that say how current they are, and hold their table open.

use std::collections::BTreeMap;

use penstock_timeline::{BEGINNING, DAY, Instant};
use penstock_wire::Heartbeat;

const MAX_SENDERS: usize = 10_000;
/// One that has let go is still shown for this long.
const SILENCE_SHOWN: i64 = DAY;

#[derive(Clone)]
pub struct Sender {
    /// What it has last said.
    pub through: Option<Instant>,
    /// Never before what the table was complete through when it began to hold.
    pub holds_at: Option<Instant>,
    pub heard_at: Instant,
    /// When it was first heard or expected, or was last catching up.
    progressed_at: Instant,
    /// A topic is known from its table's definition, and needs no storing.
    is_defined: bool,
}

impl Sender {
    pub fn lets_go_at(&self, timeout: i64) -> Instant {
        self.progressed_at.max(self.through.unwrap_or(Instant::MIN)).saturating_add(timeout)
    }
}

pub(super) struct Senders(pub BTreeMap<String, Sender>);

impl Senders {
    /// Those that were holding when the table was last flushed lag until they are heard again.
    /// The table may have been complete through a later time than theirs, so it names none meanwhile.
    pub fn resume(stored: &BTreeMap<String, Instant>, now: Instant) -> Self {
        let sender = |(name, through): (&String, &Instant)| {
            let (through, holds_at) = (Some(*through), Some(BEGINNING));
            (
                name.clone(),
                Sender { through, holds_at, heard_at: now, progressed_at: now, is_defined: false },
            )
        };
        Senders(stored.iter().map(sender).collect())
    }

    /// It holds all time open until it is heard.
    pub fn expect(&mut self, name: String, now: Instant) {
        let (through, holds_at) = (None, None);
        self.0.insert(
            name,
            Sender { through, holds_at, heard_at: now, progressed_at: now, is_defined: true },
        );
    }

    fn holding(&self, now: Instant, timeout: i64) -> impl Iterator<Item = (&String, &Sender)> {
        self.0.iter().filter(move |(_, it)| now < it.lets_go_at(timeout))
    }

    pub fn through(&self, now: Instant, timeout: i64) -> Option<Instant> {
        self.holding(now, timeout).map(|(_, it)| it.holds_at).fold(Some(now), Ord::min)
    }

    pub fn hear(&mut self, heartbeat: &Heartbeat, now: Instant, timeout: i64) {
        let known = self.0.get(&heartbeat.sender);
        if heartbeat.has_ended || known.is_none() && self.0.len() >= MAX_SENDERS {
            self.0.remove(&heartbeat.sender);
            return;
        }
        let through = heartbeat.through.map(|it| it.min(now)).max(known.and_then(|it| it.through));
        let floor = match known.filter(|it| now < it.lets_go_at(timeout)) {
            Some(holding) => holding.holds_at,
            None => self.through(now, timeout),
        };
        let sender = Sender {
            through,
            holds_at: floor.max(through),
            heard_at: now,
            progressed_at: known
                .filter(|_| !heartbeat.is_catching_up)
                .map_or(now, |it| it.progressed_at),
            is_defined: known.is_some_and(|it| it.is_defined),
        };
        self.0.insert(heartbeat.sender.clone(), sender);
    }

    /// Forgets those that have long been silent, and gives those that a ledger must have.
    pub fn review(&mut self, now: Instant, timeout: i64) -> BTreeMap<String, Instant> {
        self.0.retain(|_, it| {
            it.is_defined || now < it.heard_at.saturating_add(timeout.max(SILENCE_SHOWN))
        });
        let kept = self.holding(now, timeout).filter(|(_, it)| !it.is_defined);
        kept.map(|(name, it)| {
            (name.clone(), it.holds_at.max(it.through).unwrap_or(it.progressed_at))
        })
        .collect()
    }
}
