//! Reads kept records a second time, each on its own, so that none can swallow its neighbour.

use penstock_project::Format;
use penstock_timeline::Instant;

use crate::decoded::Span;
use crate::{Decoded, Decoder, Error, Layout, Target};

/// Records that were all written one way.
pub struct Records {
    bytes: Vec<u8>,
    spans: Vec<Span>,
}

impl Records {
    pub fn new<'a>(records: impl IntoIterator<Item = &'a str>) -> Self {
        let (mut bytes, mut spans) = (Vec::new(), Vec::new());
        for record in records {
            spans.push(Span { start: bytes.len(), end: bytes.len() + record.len() });
            bytes.extend_from_slice(record.as_bytes());
            bytes.push(b'\n');
        }
        Records { bytes, spans }
    }

    /// The position of the record that a row or a reject has its place in.
    pub fn position(&self, place: &std::ops::Range<usize>) -> usize {
        self.spans.partition_point(|span| span.start < place.start)
    }

    /// Each record gives one row or one reject. `header` is the one they had, if they were CSV.
    pub fn decode(
        &self,
        target: &Target,
        header: Option<&str>,
        written_at: Instant,
    ) -> Result<Decoded<'_>, Error> {
        let options = &target.options;
        let layout = match (options.format.or(header.map(|_| Format::Csv)), header) {
            // A record of a Parquet file is kept as JSON.
            (None | Some(Format::Json | Format::Parquet), _) => Layout::json_lines(),
            (Some(Format::Csv), None | Some("")) if !options.headerless => {
                return Err(Error::Unreadable("no CSV header was kept with it".into()));
            }
            (format @ Some(Format::Csv), Some(header)) if !options.headerless => {
                Layout::of_head(format!("{header}\n").as_bytes(), format, target)?
            }
            (format, _) => Layout::of_head(&self.bytes, format, target)?,
        };
        Decoder::new(target, &layout, written_at).decode_each(&self.bytes, &self.spans)
    }
}
