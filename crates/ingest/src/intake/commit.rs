//! One group of requests: resends are taken out, and the rest becomes one record of the log. A
//! table's groups go one after another, so a retry always finds what its first attempt left.

use std::collections::HashMap;

use arrow::array::{AsArray, BooleanArray, RecordBatch};
use arrow::compute::{concat_batches, filter_record_batch};
use arrow::datatypes::Int64Type;
use futures::channel::oneshot;
use penstock_store::threads::lock;
use penstock_timeline::{END, Range, RangeSet};

use super::entry::Entry;
use super::request::Batch;
use super::singles::Single;
use super::{Contents, Receipt, Refusal, Rejection, Shared};

const REJECTS_SHOWN: usize = 10;
const MAX_GAPS_PER_SOURCE: usize = 1024;

pub(super) type Reply = oneshot::Sender<Result<Receipt, Refusal>>;

pub(super) enum Waiting {
    Decoded(Submission),
    Single(Single),
}

pub(super) struct Submission {
    pub batch: Batch,
    /// If there are several, each is for one new event.
    pub replies: Vec<Reply>,
}

impl Submission {
    /// Answers a refusal at once.
    pub fn of(decoded: Result<Batch, Refusal>, reply: Reply) -> Option<Self> {
        match decoded {
            Ok(batch) => return Some(Submission { batch, replies: vec![reply] }),
            Err(refusal) => drop(reply.send(Err(refusal))),
        }
        None
    }

    fn answer(self, mut outcome: Result<Receipt, Refusal>) {
        // Its memory is the tail's now, and must not count twice against the next request.
        drop(self.batch);
        outcome.iter_mut().for_each(|receipt| receipt.accepted /= self.replies.len() as u64);
        self.replies.into_iter().for_each(|reply| drop(reply.send(outcome.clone())));
    }
}

/// What the group's earlier requests have brought.
#[derive(Default)]
struct Seen {
    bodies: HashMap<[u64; 2], u64>,
    received: HashMap<String, RangeSet>,
}

impl Shared {
    pub(super) fn commit(&self, waiting: Vec<Waiting>) {
        let (mut singles, mut decoded) = (Vec::new(), Vec::new());
        for request in waiting {
            match request {
                Waiting::Single(single) => singles.push(single),
                Waiting::Decoded(submission) => decoded.push(submission),
            }
        }
        // Singles go first, as their keys are known to be new.
        let group = self.decode_singles(singles).into_iter().chain(decoded);
        let (mut seen, mut admitted) = (Seen::default(), Vec::new());
        let mut contents = lock(&self.contents);
        for mut submission in group {
            match admit(&mut submission.batch, &contents, &mut seen) {
                Ok(receipt) => admitted.push((submission, receipt)),
                Err(refusal) => submission.answer(Err(refusal)),
            }
        }
        let earliest = admitted.iter().map(|(submission, _)| submission.batch.earliest).min();
        contents.earliest_being_logged = earliest.unwrap_or(END);
        drop(contents);
        let outcome = self.store(admitted.iter_mut().map(|(submission, _)| &mut submission.batch));
        lock(&self.contents).earliest_being_logged = END;
        for (submission, receipt) in admitted {
            outcome.iter().for_each(|()| (self.observer)(&receipt));
            submission.answer(outcome.clone().map(|()| receipt));
        }
    }

    fn store<'a>(&self, batches: impl Iterator<Item = &'a mut Batch>) -> Result<(), Refusal> {
        let (mut entries, mut parts, mut small) = (Vec::new(), Vec::new(), Entry::default());
        for batch in batches {
            let entry = std::mem::take(&mut batch.entry);
            if batch.encoded.is_none() && entry.bytes() < super::entry::LARGE_BYTES {
                small.absorb(entry);
                continue;
            }
            // In their order, as a keyed table's last row wins.
            settle(&mut small, &mut entries, &mut parts)?;
            parts.push(
                batch.encoded.take().map_or_else(|| entry.encode(), Ok).map_err(Refusal::failed)?,
            );
            entries.push(entry);
        }
        settle(&mut small, &mut entries, &mut parts)?;
        if entries.is_empty() {
            return Ok(());
        }
        self.budget.check_disk()?;
        let sequence = self.log.append(&parts).map_err(Refusal::of_disk)?;
        self.change(|contents| {
            for entry in entries {
                contents.apply(sequence, entry).expect("the rows have the table's schema");
            }
        });
        Ok(())
    }
}

/// Makes one entry, with one batch, of many small requests.
fn settle(
    small: &mut Entry,
    entries: &mut Vec<Entry>,
    parts: &mut Vec<Vec<u8>>,
) -> Result<(), Refusal> {
    let mut entry = std::mem::take(small);
    if entry.rows.is_empty() && entry.rejects.is_empty() && entry.marks.deliveries.is_empty() {
        return Ok(());
    }
    for batches in [&mut entry.rows, &mut entry.rejects].into_iter().filter(|it| it.len() > 1) {
        *batches =
            vec![concat_batches(batches[0].schema_ref(), &*batches).map_err(Refusal::failed)?];
    }
    parts.push(entry.encode().map_err(Refusal::failed)?);
    entries.push(entry);
    Ok(())
}

/// Takes out of `batch` what the table has already, and counts.
fn admit(batch: &mut Batch, contents: &Contents, seen: &mut Seen) -> Result<Receipt, Refusal> {
    let count =
        |batches: &[RecordBatch]| batches.iter().map(|it| it.num_rows() as u64).sum::<u64>();
    let received = count(&batch.entry.rows) + count(&batch.entry.rejects);
    if contents.floor.is_some_and(|floor| batch.earliest < floor) {
        return Err(Refusal::Failed(
            "some of these events expired as they came in; send them again".into(),
        ));
    }
    for key in batch.entry.marks.keys.clone() {
        match contents.keys.body_of(&key).or(seen.bodies.get(&key.hash).copied()) {
            None => drop(seen.bodies.insert(key.hash, key.body)),
            Some(body) if body == key.body => (batch.entry, batch.encoded) = Default::default(),
            Some(_) => return Err(Refusal::KeyReused),
        }
    }
    if let Some(delivery) = batch.entry.marks.deliveries.first().cloned() {
        let stored =
            || contents.sources.get(&delivery.source).cloned().unwrap_or_default().received;
        let known = seen.received.entry(delivery.source.clone()).or_insert_with(stored);
        let with_it = known.union(&delivery.bytes.into());
        if with_it.iter().count() > MAX_GAPS_PER_SOURCE + 1 {
            return Err(Refusal::Invalid(format!(
                "the positions of this source leave over {MAX_GAPS_PER_SOURCE} gaps; a position counts bytes"
            )));
        }
        if known.covers(delivery.bytes) {
            (batch.entry, batch.encoded) = Default::default();
        } else if known.overlaps(delivery.bytes) {
            batch.encoded = None;
            trim(&mut batch.entry.rows, &batch.places[0], known)?;
            trim(&mut batch.entry.rejects, &batch.places[1], known)?;
        }
        *known = with_it;
    }
    let (accepted, rejected) = (count(&batch.entry.rows), count(&batch.entry.rejects));
    let rejects = batch.entry.rejects.iter().flat_map(rejections).take(REJECTS_SHOWN).collect();
    Ok(Receipt { accepted, rejected, duplicate: received - accepted - rejected, rejects })
}

fn trim(batches: &mut Vec<RecordBatch>, places: &[Range], known: &RangeSet) -> Result<(), Refusal> {
    let mut places = places.iter();
    for batch in batches.iter_mut() {
        let is_new = places.by_ref().take(batch.num_rows()).map(|place| !known.covers(*place));
        let is_new = BooleanArray::from(is_new.collect::<Vec<_>>());
        *batch = filter_record_batch(batch, &is_new).map_err(Refusal::failed)?;
    }
    batches.retain(|batch| batch.num_rows() > 0);
    Ok(())
}

fn rejections(rejects: &RecordBatch) -> impl Iterator<Item = Rejection> {
    let (lines, reasons) =
        (rejects["line"].as_primitive::<Int64Type>(), rejects["reason"].as_string::<i32>());
    (0..rejects.num_rows())
        .map(|row| Rejection { line: lines.value(row), reason: reasons.value(row).into() })
}
