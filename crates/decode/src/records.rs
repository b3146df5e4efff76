//! Records that came apart, as kept rejects and messages do. None can swallow its neighbour.

use std::ops::Range;

use penstock_project::Format;
use penstock_timeline::Instant;

use crate::decoded::Span;
use crate::decoder::Yield;
use crate::{Decoded, Decoder, Error, Layout, Target};

/// Records that were all written one way.
pub struct Records {
    bytes: Vec<u8>,
    spans: Vec<Span>,
}

impl Records {
    pub fn new<'a>(records: impl Iterator<Item = &'a [u8]> + Clone) -> Self {
        let mut bytes = Vec::with_capacity(records.clone().map(|it| it.len() + 1).sum());
        let place = |record: &[u8]| {
            let start = bytes.len();
            bytes.extend_from_slice(record.strip_suffix(b"\n").unwrap_or(record));
            bytes.push(b'\n');
            Span::line(&bytes, start, bytes.len() - 1)
        };
        Records { spans: records.map(place).collect(), bytes }
    }

    /// The position of the record that a row or a reject has its place in.
    pub fn position(&self, place: &Range<usize>) -> usize {
        self.spans.partition_point(|span| span.start <= place.start) - 1
    }

    /// The same for each of several places, which are in order.
    pub fn positions(&self, places: impl Iterator<Item = Range<usize>>) -> Vec<usize> {
        let mut at = 0;
        let advance = |place: Range<usize>| {
            at += self.spans[at + 1..].iter().take_while(|it| it.start <= place.start).count();
            at
        };
        places.map(advance).collect()
    }

    /// Each record gives one row or one reject. `header` is the one they had, if they were CSV.
    pub fn decode(
        &self,
        target: &Target,
        header: Option<&str>,
        written_at: Instant,
    ) -> Result<Decoded<'_>, Error> {
        if target.options.format == Some(Format::Csv)
            && !target.options.headerless
            && header.is_none_or(str::is_empty)
        {
            return Err(Error::Unreadable("no CSV header was kept with it".into()));
        }
        let header = header.map(|it| format!("{it}\n"));
        let layout = self.layout(target, header.as_deref())?;
        Decoder::new(target, &layout, written_at).decode_each(&self.bytes, &self.spans, Yield::One)
    }

    /// `opening` is how their file starts, if it is CSV.
    pub fn layout(&self, target: &Target, opening: Option<&str>) -> Result<Layout, Error> {
        let options = &target.options;
        match (options.format.or(opening.map(|_| Format::Csv)), opening) {
            // A record of a Parquet file is kept as JSON.
            (None | Some(Format::Json | Format::Parquet | Format::Debezium), _) => {
                Ok(Layout::json_lines())
            }
            (format @ Some(Format::Csv), Some(opening)) if !options.headerless => {
                Layout::of_head(opening.as_bytes(), format, target)
            }
            (format, _) => Layout::of_head(&self.bytes, format, target),
        }
    }

    /// A message of JSON or CSV may hold any number of records.
    pub fn decode_messages(
        &self,
        target: &Target,
        layout: &Layout,
        now: Instant,
    ) -> Result<Decoded<'_>, Error> {
        Decoder::new(target, layout, now).decode_each(&self.bytes, &self.spans, Yield::Any)
    }
}
