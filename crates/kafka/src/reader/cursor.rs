//! Where the reading of one partition stands.

use std::ops::Range;

use penstock_wire::{Message, MessageWriter, Messages, Partition};

use super::Place;

pub(super) struct Cursor {
    pub partition: Partition,
    pub next: i64,
    /// The consumer is not at `next`, and what it gives for this partition does not count.
    pub must_seek: bool,
    /// Where the batch that is being gathered starts.
    start: i64,
    batch: MessageWriter,
    lost: u64,
    /// Its place must be stored even if it has no message.
    is_new: bool,
    end: i64,
    goal: i64,
    /// How many surveys have found the same end since the consumer said that it was there.
    surveys_at_end: Option<u32>,
}

impl Cursor {
    pub fn new((partition, next): Place, is_new: bool) -> Self {
        Cursor {
            partition,
            next,
            must_seek: true,
            start: next,
            batch: MessageWriter::default(),
            lost: 0,
            is_new,
            end: next,
            goal: next,
            surveys_at_end: None,
        }
    }

    /// Moves into the `offsets` that exist, and says why if it had to.
    pub fn fit(&mut self, offsets: Range<i64>, sets_goal: bool) -> Option<String> {
        let (number, next) = (self.partition.number, self.next);
        self.surveys_at_end =
            self.surveys_at_end.map(|it| if offsets.end == self.end { it + 1 } else { 0 });
        self.end = offsets.end;
        self.goal = if sets_goal { offsets.end } else { self.goal.min(offsets.end) };
        if next > offsets.end {
            // Where topics have no ids, this is how a new one of the same name shows.
            let restart = if self.partition.topic_id == Partition::UNKNOWN_TOPIC_ID {
                offsets.start
            } else {
                offsets.end
            };
            let partition =
                Partition { rewinds: self.partition.rewinds + 1, ..self.partition.clone() };
            *self = Cursor {
                end: self.end,
                goal: self.goal,
                ..Cursor::new((partition, restart), true)
            };
            return Some(format!(
                "partition {number} now ends at offset {}, but was read up to {next}; it is read on from {restart}",
                offsets.end
            ));
        }
        // Until the consumer has failed, it may still have those messages in its queue.
        (next < offsets.start && self.must_seek).then(|| {
            (self.lost, self.next) = (self.lost + (offsets.start - next) as u64, offsets.start);
            format!(
                "offsets {next} to {} of partition {number} were deleted before they were read",
                offsets.start - 1
            )
        })
    }

    pub fn push(&mut self, message: &Message) {
        if message.offset >= self.next && !self.must_seek {
            // A tombstone can delete its key's row.
            if !message.value.is_empty() || message.key.is_some() {
                self.batch.push(message);
            }
            (self.next, self.surveys_at_end) = (message.offset + 1, None);
        }
    }

    /// A position past the end may be from before a rewind.
    pub fn skip_to(&mut self, next: i64) {
        if !self.must_seek && next <= self.end {
            self.next = self.next.max(next);
        }
    }

    pub fn meet_end(&mut self) {
        self.surveys_at_end = (!self.must_seek).then_some(0);
    }

    pub fn take(&mut self) -> Option<Messages> {
        (std::mem::take(&mut self.is_new) || self.start < self.next).then(|| Messages {
            partition: self.partition.clone(),
            offsets: std::mem::replace(&mut self.start, self.next)..self.next,
            lost: std::mem::take(&mut self.lost),
            body: self.batch.take(),
        })
    }

    /// Compaction can empty a partition's last offsets, and then no message or marker reaches them.
    fn has_nothing_more(&self) -> bool {
        self.surveys_at_end >= Some(2)
    }

    pub fn has_reached_goal(&self) -> bool {
        self.next >= self.goal || self.has_nothing_more()
    }

    pub fn lag(&self) -> u64 {
        if self.has_nothing_more() { 0 } else { (self.end - self.next).max(0) as u64 }
    }
}
