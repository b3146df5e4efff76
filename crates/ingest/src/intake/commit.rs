//! One group of requests: resends are taken out, and the rest becomes one record of the log. A
//! table's groups go one after another, so a retry always finds what its first attempt left.

use arrow::compute::concat_batches;
use futures::channel::oneshot;
use penstock_store::threads::lock;
use penstock_timeline::END;
use penstock_wire::Receipt;

use super::admit::Admission;
use super::entry::{Entry, Marks};
use super::request::Batch;
use super::singles::Single;
use super::{Refusal, Shared};

pub(super) type Reply = oneshot::Sender<Result<Receipt, Refusal>>;

#[expect(clippy::large_enum_variant, reason = "a box would cost each request an allocation")]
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
        let mut contents = lock(&self.contents);
        let (mut admission, mut admitted) = (Admission::new(&contents), Vec::new());
        for mut submission in group {
            match admission.admit(&mut submission.batch) {
                Ok(receipt) => admitted.push((submission, receipt)),
                Err(refusal) => submission.answer(Err(refusal)),
            }
        }
        let marks = admission.marks;
        let earliest = admitted.iter().map(|(submission, _)| submission.batch.earliest).min();
        contents.earliest_being_logged = earliest.unwrap_or(END);
        drop(contents);
        let outcome =
            self.store(admitted.iter_mut().map(|(submission, _)| &mut submission.batch), marks);
        lock(&self.contents).earliest_being_logged = END;
        for (submission, receipt) in admitted {
            outcome.iter().for_each(|()| (self.observer)(&receipt));
            submission.answer(outcome.clone().map(|()| receipt));
        }
    }

    fn store<'a>(
        &self,
        batches: impl Iterator<Item = &'a mut Batch>,
        marks: Marks,
    ) -> Result<(), Refusal> {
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
        small.absorb(Entry { marks, ..Entry::default() });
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
    if entry.rows.is_empty()
        && entry.rejects.is_empty()
        && entry.marks.deliveries.is_empty()
        && entry.marks.keys.is_empty()
        && entry.marks.replica.is_none()
    {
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
