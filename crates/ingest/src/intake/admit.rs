//! Takes resends out of a request, and counts what is left.

use std::collections::{HashMap, HashSet};

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::compute::filter_record_batch;
use arrow::datatypes::Int64Type;
use penstock_timeline::{Instant, Range, RangeSet};
use penstock_wire::{Receipt, Rejection};

use super::entry::Marks;
use super::keys::Key;
use super::request::{Batch, Claim, Origin};
use super::sources::{Delivery, Draft, Stream};
use super::{Contents, Refusal};

const MAX_GAPS_PER_SOURCE: usize = 1024;

/// Admits the requests of one group, each knowing what the earlier ones have brought.
pub(super) struct Admission<'a> {
    contents: &'a Contents,
    now: Instant,
    bodies: HashMap<[u64; 2], u64>,
    sources: Draft<'a>,
    /// What the group adds beyond its requests' own keys.
    pub marks: Marks,
}

impl<'a> Admission<'a> {
    pub fn new(contents: &'a Contents) -> Self {
        Admission {
            contents,
            now: contents.stored.appended.lake.clock.now(),
            bodies: HashMap::new(),
            sources: Draft::over(&contents.sources),
            marks: Marks::default(),
        }
    }

    pub fn admit(&mut self, batch: &mut Batch) -> Result<Receipt, Refusal> {
        let count =
            |batches: &[RecordBatch]| batches.iter().map(|it| it.num_rows() as u64).sum::<u64>();
        let received = count(&batch.entry.rows) + count(&batch.entry.rejects);
        if self.contents.floor.is_some_and(|floor| batch.earliest < floor) {
            return Err(Refusal::Failed(
                "some of these events expired as they came in; send them again".into(),
            ));
        }
        for key in batch.entry.marks.keys.clone() {
            match self.body_before(&key) {
                None => self.admit_key(key, batch)?,
                Some(body) if body == key.body => (batch.entry, batch.encoded) = Default::default(),
                Some(_) => return Err(Refusal::KeyReused),
            }
        }
        if let Some(claim) = batch.claim.take() {
            self.admit_positions(batch, claim)?;
        }
        let (accepted, rejected) = (count(&batch.entry.rows), count(&batch.entry.rejects));
        let rejects = batch.entry.rejects.iter().flat_map(rejections).take(Receipt::REJECTS_SHOWN);
        let duplicate = received - accepted - rejected;
        Ok(Receipt {
            accepted,
            rejected,
            duplicate,
            rejects: rejects.collect(),
            ..Receipt::default()
        })
    }

    /// The hash of the body that came with this key before.
    fn body_before(&self, key: &Key) -> Option<u64> {
        self.contents.keys.body_of(key).or(self.bodies.get(&key.hash).copied())
    }

    fn admit_key(&mut self, key: Key, batch: &mut Batch) -> Result<(), Refusal> {
        self.bodies.insert(key.hash, key.body);
        if batch.places.iter().any(|it| !it.is_empty())
            && let parts = self.sources.delivery(&Stream::Parts(key), self.now)
            && let Some(known) = self.received(&parts)
        {
            batch.leave_out(known)?;
            self.deliver(Delivery { is_last: true, ..parts });
        }
        Ok(())
    }

    fn received(&self, delivery: &Delivery) -> Option<&RangeSet> {
        self.sources.get(&delivery.source).map(|it| &it.received)
    }

    fn deliver(&mut self, delivery: Delivery) {
        self.sources.apply(delivery.clone());
        self.marks.deliveries.push(delivery);
    }

    fn admit_positions(&mut self, batch: &mut Batch, claim: Claim) -> Result<(), Refusal> {
        let mut delivery =
            Delivery { first: claim.range, ..self.sources.delivery(&claim.stream, self.now) };
        let (is_new_source, mut known) = match self.received(&delivery) {
            Some(received) => (false, received.clone()),
            None => (true, RangeSet::default()),
        };
        let gaps = || known.union(&claim.range.into()).iter().count().saturating_sub(1);
        if matches!(claim.stream, Stream::Named(_))
            && gaps() > MAX_GAPS_PER_SOURCE
            && gaps() >= known.iter().count()
        {
            return Err(Refusal::Invalid(format!(
                "the positions of this source leave over {MAX_GAPS_PER_SOURCE} gaps; a position counts bytes"
            )));
        }
        if let Some((_, lost)) =
            delivery.partition.as_mut().filter(|_| !known.contains(claim.range.start))
        {
            *lost = claim.lost;
        }
        if is_new_source
            || delivery.file.is_some()
            || delivery.alias.is_some()
            || !known.covers(claim.range)
        {
            self.deliver(delivery);
        }
        for (origin, messages) in claim.forwarded {
            let unread = messages.into_iter().filter(|(offset, _)| !known.contains(*offset));
            let resent = self.resent(&origin, unread.collect());
            if !resent.is_empty() {
                known = known
                    .iter()
                    .chain(resent.into_iter().map(|it| Range::new(it, it + 1)))
                    .collect();
            }
        }
        if known.covers(claim.range) {
            (batch.entry.rows, batch.entry.rejects, batch.encoded) = Default::default();
        } else if known.overlaps(claim.range) {
            batch.leave_out(&known)?;
        }
        Ok(())
    }

    /// The offsets of the messages that a relay has written twice, or that came another way too.
    fn resent(&mut self, origin: &Origin, messages: Vec<(i64, Range)>) -> Vec<i64> {
        let (name, body, length) = match origin {
            Origin::Stream(stream) => return self.resent_in(stream, messages),
            Origin::Key(name, body, length) => (name, *body, *length),
        };
        // It is too late to refuse a key that is used again, so its other content counts apart.
        let mut key = Key::new(name, body, self.now);
        if self.body_before(&key).is_some_and(|before| before != body) {
            key = Key::new(&format!("{name}\n{body}"), body, self.now);
        }
        if self.body_before(&key).is_some() {
            return messages.into_iter().map(|(offset, _)| offset).collect();
        }
        let resent = self.resent_in(&Stream::Parts(key), messages);
        let parts = self.sources.delivery(&Stream::Parts(key), self.now);
        if self.received(&parts).is_some_and(|it| it.covers(Range::new(0, length))) {
            self.deliver(Delivery { is_last: true, ..parts });
            self.bodies.insert(key.hash, body);
            self.marks.keys.push(key);
        }
        resent
    }

    fn resent_in(&mut self, stream: &Stream, messages: Vec<(i64, Range)>) -> Vec<i64> {
        let delivery = self.sources.delivery(stream, self.now);
        let (received, mut new, mut resent) =
            (self.received(&delivery), HashSet::new(), Vec::new());
        for (offset, place) in messages {
            if received.is_some_and(|it| it.covers(place)) || !new.insert((place.start, place.end))
            {
                resent.push(offset);
            }
        }
        self.deliver(Delivery { more: new.into_iter().map(Range::from).collect(), ..delivery });
        resent
    }
}

impl Batch {
    fn leave_out(&mut self, known: &RangeSet) -> Result<(), Refusal> {
        self.encoded = None;
        for (batches, places) in
            [&mut self.entry.rows, &mut self.entry.rejects].into_iter().zip(&self.places)
        {
            let mut places = places.iter();
            for batch in batches.iter_mut() {
                let is_new =
                    places.by_ref().take(batch.num_rows()).map(|place| !known.covers(*place));
                let is_new = BooleanArray::from(is_new.collect::<Vec<_>>());
                *batch = filter_record_batch(batch, &is_new).map_err(Refusal::failed)?;
            }
            batches.retain(|batch| batch.num_rows() > 0);
        }
        Ok(())
    }
}

fn rejections(rejects: &RecordBatch) -> impl Iterator<Item = Rejection> {
    let (lines, reasons) =
        (rejects["line"].as_primitive::<Int64Type>(), rejects["reason"].as_string::<i32>());
    (0..rejects.num_rows())
        .map(|row| Rejection { line: lines.value(row), reason: reasons.value(row).into() })
}
