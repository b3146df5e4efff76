//! From a partition's messages to the rows and rejects that they would add.

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{RecordBatch, StringArray};
use penstock_decode::{Layout, Records, Reject, Target};
use penstock_project::{Format, hidden};
use penstock_timeline::Range;
use penstock_wire::{Forwarded, Identity, Message, Messages};

use super::request::{Batch, Claim, NO_LOAD, Origin};
use super::sources::Stream;
use super::{Intaker, Refusal, tombstones};
use crate::envelope::{self, Envelope};
use crate::rows::{Provenance, RowMaker};

/// Messages that follow one another, and were written one way.
struct Run<'a> {
    messages: Vec<&'a Message<'a>>,
    partition: i32,
    source: String,
    are_tombstones: bool,
}

impl Intaker {
    pub(super) fn fill_from_messages(
        &self,
        batch: &mut Batch,
        parcel: &Messages,
        maker: &RowMaker,
    ) -> Result<(), Refusal> {
        let (partition, mut messages) = (&parcel.partition, parcel.iter().collect::<Vec<_>>());
        let rewritten: Vec<_> =
            messages.iter().map(|it| tombstones::rewritten(&self.table, it)).collect();
        let mut is_tombstone = HashSet::new();
        for (message, value) in messages
            .iter_mut()
            .zip(&rewritten)
            .filter_map(|(it, value)| Some((it, value.as_ref()?)))
        {
            is_tombstone.extend(message.value.is_empty().then_some(message.offset));
            message.value = value;
        }
        messages.retain(|it| !it.value.is_empty());
        let mut claim = Claim {
            stream: Stream::Partition(partition.clone()),
            range: Range::new(parcel.offsets.start, parcel.offsets.end),
            lost: parcel.lost,
            forwarded: Vec::new(),
        };
        let is_alike = |a: &Message, b: &Message| {
            a.fault.is_some() == b.fault.is_some()
                && is_tombstone.contains(&a.offset) == is_tombstone.contains(&b.offset)
                && a.sender.as_ref().map(|it| it.0) == b.sender.as_ref().map(|it| it.0)
        };
        for alike in messages.chunk_by(is_alike) {
            let sender = alike[0].sender.as_ref();
            let sender =
                sender.and_then(|(json, place)| Forwarded::parse(json, place)).unwrap_or_default();
            let source = sender
                .identity
                .source()
                .unwrap_or(format!("{}/{}", partition.topic, partition.number));
            let mut run = Run {
                messages: alike.iter().collect(),
                partition: partition.number,
                source,
                are_tombstones: is_tombstone.contains(&alike[0].offset),
            };
            let mut target = self.message_target.clone();
            target.options.format = target.options.format.or(sender.format.map(Format::from));
            if run.are_tombstones {
                target.make_json();
            }
            let opening = sender
                .opening
                .as_deref()
                .filter(|_| matches!(target.options.format, None | Some(Format::Csv)));
            opening.is_none().then(|| target.make_positional());
            let mut records = Records::new(alike.iter().map(|it| it.value));
            let unmarked = opening.map(|it| it.trim_start_matches('\u{feff}'));
            let layout = records.layout(&target, unmarked);
            let header_bytes =
                match (layout.as_ref().map_or(0, Layout::header_bytes), opening.zip(unmarked)) {
                    (bytes @ 1.., Some((opening, unmarked))) => {
                        (bytes + opening.len() - unmarked.len()) as i64
                    }
                    _ => 0,
                };
            claim.forwarded.extend(origin(sender.identity, sender.whole, alike, header_bytes));
            if header_bytes > 0 {
                run.messages
                    .retain(|it| it.sender.as_ref().is_none_or(|it| it.1.start >= header_bytes));
                records = Records::new(run.messages.iter().map(|it| it.value));
            }
            match layout.map_err(|why| why.to_string()) {
                Ok(layout) if alike[0].fault.is_none() => {
                    self.add_run(batch, &run, (&records, &layout, &target), maker)?
                }
                unreadable => {
                    let why = unreadable.err().unwrap_or_default();
                    let rejects = run.messages.iter().map(|it| Reject {
                        raw: it.value.into(),
                        reason: it.fault.unwrap_or(&why).into(),
                        line: it.offset as u64,
                        place: 0..0,
                        header: Some(run.envelope(it, None).to_header().into()),
                    });
                    batch.places[1].extend(run.messages.iter().map(|it| place(it)));
                    batch.add_rejects(&rejects.collect::<Vec<_>>(), maker, &run.provenance())?;
                }
            }
        }
        batch.claim = Some(claim);
        Ok(())
    }

    fn add_run(
        &self,
        batch: &mut Batch,
        run: &Run,
        (records, layout, target): (&Records, &Layout, &Target),
        maker: &RowMaker,
    ) -> Result<(), Refusal> {
        let mut decoded = records.decode_messages(target, layout, maker.now)?;
        let (header, places) = (decoded.header.clone(), decoded.places().collect::<Vec<_>>());
        let envelope = |at: usize| run.envelope(run.messages[at], header.as_deref());
        let owners = records.positions(places.iter().cloned());
        let mut failures = Vec::new();
        if self.table.columns.iter().any(|it| it.metadata.is_some()) {
            let envelopes: Vec<Envelope> = owners.iter().copied().map(envelope).collect();
            failures = envelope::fill(&mut decoded, &self.table, maker.zone, envelopes.iter())
                .map_err(Refusal::failed)?;
        }
        let (mut rows, mut rejects) =
            maker.rows_except(decoded, failures, &run.provenance()).map_err(Refusal::failed)?;
        let is_kept = |(place, _): &(&std::ops::Range<usize>, &usize)| {
            rejects.binary_search_by_key(&place.start, |reject| reject.place.start).is_err()
        };
        let kept: Vec<usize> =
            places.iter().zip(&owners).filter(is_kept).map(|(_, at)| *at).collect();
        if let Ok(at) = rows.schema_ref().index_of(hidden::HEADER) {
            let (schema, mut columns, _) = rows.into_parts();
            columns[at] = Arc::new(StringArray::from_iter_values(
                kept.iter().map(|it| envelope(*it).to_header()),
            ));
            rows = RecordBatch::try_new(schema, columns).map_err(Refusal::failed)?;
        }
        batch.places[0].extend(kept.iter().map(|at| place(run.messages[*at])));
        for reject in &mut rejects {
            let at = records.position(&reject.place);
            (reject.line, reject.header) =
                (run.messages[at].offset as u64, Some(envelope(at).to_header().into()));
            batch.places[1].push(place(run.messages[at]));
        }
        batch.add_rows(rows, maker)?;
        batch.add_rejects(&rejects, maker, &run.provenance())
    }
}

impl<'a> Run<'a> {
    fn provenance(&self) -> Provenance<'_> {
        Provenance { source: &self.source, load: NO_LOAD, sequence: 0 }
    }

    fn envelope(&self, message: &Message<'a>, header: Option<&'a str>) -> Envelope<'a> {
        Envelope {
            partition: self.partition,
            offset: message.offset,
            timestamp: message.timestamp,
            key: message.key.map(Cow::from),
            header: header.filter(|it| !it.is_empty()).map(Cow::from),
            is_tombstone: self.are_tombstones,
        }
    }
}

fn place(message: &Message) -> Range {
    Range::new(message.offset, message.offset + 1)
}

/// The request that a relay has taken these messages from, and where each was in its source.
fn origin(
    identity: Identity,
    whole: Option<(u64, u32)>,
    messages: &[Message],
    header_bytes: i64,
) -> Option<(Origin, Vec<(i64, Range)>)> {
    let keyed = |name| whole.map(|(body, length)| (Origin::Key(name, body, length.into()), 0));
    let (origin, start) = match identity {
        Identity::None => return None,
        Identity::Key(key) => keyed(key)?,
        Identity::Numbered { stream, number } => keyed(format!("{stream}\n{number}"))?,
        Identity::Position { source, offset } => (
            Origin::Stream(Stream::Named(source)),
            if offset > 0 { offset - header_bytes } else { 0 },
        ),
        Identity::File { generation, offset, repeated } => {
            (Origin::Stream(Stream::File(generation)), offset - repeated as i64)
        }
    };
    let placed = messages.iter().filter_map(|message| {
        let place = message.sender.as_ref()?.1.clone();
        Some((message.offset, Range::new(start + place.start, start + place.end)))
    });
    Some((origin, placed.collect()))
}
