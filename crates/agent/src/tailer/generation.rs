//! One file's content from its first byte on, and how much of it has been sent.

use std::io;

use penstock_wire::{Identity, MediaType, Request};
use serde::{Deserialize, Serialize};

use crate::content::{Content, Mark, hash};
use crate::framing::{Framing, whole_lines};
use crate::listing::{Found, Stamp};
use crate::{Input, SECOND};

/// A longer record is cut here.
const MAX_RECORD_BYTES: usize = 32 << 20;
/// A program goes on writing to a rotated file until it is told to reopen.
const GRACE: i64 = 2 * SECOND;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Generation {
    pub id: u64,
    /// The path that its program writes to.
    pub origin: String,
    /// Where it was seen last.
    pub path: String,
    pub stamp: Stamp,
    pub acknowledged: u64,
    /// Of all that has been sent.
    pub mark: Mark,
    pub lines: Vec<u32>,
    /// A line was sent without its end, so no further hash would be a fresh reader's.
    pub has_torn_line: bool,
    /// Its file had no more to send at this `stamp`, and will get none.
    pub is_done: bool,
    /// Since when it is in no file that is known.
    pub lost_at: Option<i64>,
    /// It was lost as its file now holds something else.
    pub was_overwritten: bool,
    #[serde(skip)]
    pub input: usize,
    #[serde(skip)]
    pub content: Option<Content>,
    /// Its file was deleted or moved away, but is still open.
    #[serde(skip)]
    pub is_unlisted: bool,
    /// A read has found that its file is not what it was.
    #[serde(skip)]
    pub has_moved: bool,
    #[serde(skip)]
    pub due_at: Option<i64>,
    /// How much must be acknowledged for the next heartbeat's time.
    #[serde(skip)]
    pub owed: Option<u64>,
    #[serde(skip)]
    pub holds_a_line: bool,
    #[serde(skip)]
    pub error: Option<String>,
}

#[derive(Clone, Copy)]
pub(super) struct Piece {
    end: u64,
    /// The file had no further record.
    pub is_last: bool,
}

pub(super) fn line_hashes(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.split_inclusive(|it| *it == b'\n').map(|line| hash(line.trim_ascii_end()) as u32)
}

impl Generation {
    pub fn new(found: &Found) -> Self {
        let origin = found.base.clone().unwrap_or(found.path.clone());
        Generation { id: rand::random(), origin, ..Generation::default() }
    }

    pub fn is_rotated(&self) -> bool {
        self.path != self.origin || self.is_unlisted
    }

    /// When a rotated file's last line will be sent, if it is held back.
    pub fn awaited_until(&self) -> Option<i64> {
        self.due_at.filter(|_| self.holds_a_line && self.is_rotated() && self.error.is_none())
    }

    pub fn backlog(&self) -> u64 {
        if self.is_done { 0 } else { self.stamp.size.saturating_sub(self.acknowledged) }
    }

    pub fn wake(&mut self) {
        self.is_done = false;
        if self.error.is_none() || self.due_at.is_none() {
            self.due_at = Some(0);
        }
    }

    pub fn fail(&mut self, error: String, retry_at: i64) {
        (self.error, self.due_at, self.is_done) = (Some(error), Some(retry_at), false);
    }

    pub fn lose(&mut self, now: i64) {
        (self.lost_at, self.is_unlisted, self.holds_a_line) =
            (self.lost_at.or(Some(now)), false, false);
        (self.content, self.due_at, self.owed, self.error) = (None, None, None, None);
    }

    pub fn advance(&mut self, piece: Piece) {
        (self.acknowledged, self.error) = (piece.end, None);
        self.owed = self.owed.filter(|owed| !piece.is_last && piece.end < *owed);
    }

    /// The next whole records, of about `size` bytes. `sender` is the agent's name and its state's id.
    pub fn read(
        &mut self,
        size: usize,
        input: &Input,
        (agent, state): (&str, u32),
        is_complete: bool,
        now: i64,
    ) -> io::Result<Option<(Request, Piece)>> {
        let Some(mut content) = self.take_content()? else { return Ok(self.give_up()) };
        // A few bytes that were sent before come first, for the mark.
        let known = self.acknowledged.min(Mark::END_BYTES as u64) as usize;
        let from = self.acknowledged - known as u64;
        let format = self.format(input, &mut content)?;
        let body = self.opening(format, &mut content)?;
        let framing = match (&input.record_start, format) {
            (Some(pattern), _) => Framing::Start(pattern),
            (None, Some(MediaType::Csv)) => Framing::Csv,
            _ => Framing::Lines,
        };
        let unread =
            (content.length()?.saturating_sub(self.acknowledged) + 1).min(size as u64) as usize;
        let (mut bytes, mut wanted) = (Vec::new(), unread);
        let (mut whole, is_last) = loop {
            content.read(from + bytes.len() as u64, known + wanted - bytes.len(), &mut bytes)?;
            let new = bytes.get(known..).unwrap_or_default();
            match (framing.whole_records(new), new.len() < wanted) {
                (0, false) if wanted < MAX_RECORD_BYTES => {
                    wanted = (2 * wanted).clamp(4096, MAX_RECORD_BYTES)
                }
                (0, false) => {
                    tracing::warn!(
                        file = self.path,
                        "a record is cut at the limit of {} MiB",
                        MAX_RECORD_BYTES >> 20
                    );
                    break (
                        Some(whole_lines(new)).filter(|it| *it > 0).unwrap_or(new.len()),
                        false,
                    );
                }
                cut => break cut,
            }
        };
        // Checked after the read, as the file may be truncated at any moment.
        if !content.is_packed() && !self.mark.fits(&mut content)? {
            return Ok(self.give_up());
        }
        let (new, modified) =
            (bytes.get(known..).unwrap_or_default(), Stamp::of(&content.metadata()?).modified);
        // A file's time may be from another clock, which is ahead.
        let is_quiet_for = |time: i64| now.abs_diff(modified) >= time as u64;
        self.due_at = Some(0);
        if is_last {
            let is_over =
                is_complete || content.is_packed() || self.is_rotated() && is_quiet_for(GRACE);
            let patience =
                framing.patience().filter(|_| whole < new.len() && whole_lines(new) == new.len());
            if is_over || patience.is_some_and(is_quiet_for) {
                whole = new.len();
            }
            let rest = self
                .is_rotated()
                .then_some(GRACE)
                .filter(|_| !is_over && (whole < new.len() || self.is_unlisted));
            let waits = patience.filter(|_| whole < new.len()).into_iter().chain(rest);
            self.due_at = waits.min().map(|time| modified.min(now) + time);
            self.holds_a_line = whole < new.len();
            self.is_done = is_over && whole == 0;
            // Once more, to close it when this has been acknowledged.
            self.due_at = self.due_at.or((is_over && whole > 0).then_some(0));
        }
        self.content = (!self.is_done).then_some(content);
        if whole == 0 {
            (self.owed, self.error) = (None, None);
            if self.is_done && self.is_unlisted {
                self.lose(now);
            }
            return Ok(None);
        }
        let (offset, repeated) = (self.acknowledged, body.len());
        bytes.truncate(known + whole);
        self.note_sent(from, &bytes);
        bytes.splice(..known, body);
        let generation = penstock_wire::Generation {
            agent: agent.into(),
            file: self.origin.clone(),
            state,
            id: self.id,
            lines: self.lines.clone(),
        };
        let request = Request {
            body: bytes.into(),
            format,
            identity: Identity::File { generation, offset: offset as i64, repeated },
            record_start: input.record_start.as_ref().map(|it| it.as_str().into()),
        };
        Ok(Some((request, Piece { end: offset + whole as u64, is_last })))
    }

    /// `None` if its path leads to another file now.
    fn take_content(&mut self) -> io::Result<Option<Content>> {
        // Until something is sent, the file may yet turn out to start with zeros.
        if let Some(open) = self.content.take().filter(|_| self.mark.length > 0 || self.is_unlisted)
        {
            return Ok(Some(open));
        }
        match Content::open(&self.path) {
            Ok(content) => {
                Ok((Stamp::of(&content.metadata()?).file == self.stamp.file).then_some(content))
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Until the next scan has looked for it.
    fn give_up<T>(&mut self) -> Option<T> {
        (self.has_moved, self.due_at, self.stamp.modified) = (true, None, i64::MIN);
        None
    }

    fn format(&self, input: &Input, content: &mut Content) -> io::Result<Option<MediaType>> {
        let name = self.origin.rsplit('/').next().unwrap_or_default().to_lowercase();
        let by_name = name.split(['.', '-']).skip(1).find_map(|ending| match ending {
            "json" | "jsonl" | "ndjson" => Some(MediaType::Json),
            "csv" | "tsv" | "psv" => Some(MediaType::Csv),
            _ => None,
        });
        match input.format.or(by_name) {
            // Its first line may be what a truncation has left of one.
            None => {
                let start = content.bytes(0, 4096)?;
                let is_json =
                    start.split(|it| *it == b'\n').take(2).any(|line| line.starts_with(b"{\""))
                        || start.starts_with(b"{");
                Ok(is_json.then_some(MediaType::Json))
            }
            known => Ok(known),
        }
    }

    /// The first lines again, in which a server looks for a CSV header. A file of no known format
    /// may be CSV too.
    fn opening(&self, format: Option<MediaType>, content: &mut Content) -> io::Result<Vec<u8>> {
        let (lines, bytes) = match format {
            Some(MediaType::Csv) => (50, 64 << 10),
            None => (8, 4 << 10),
            Some(_) => return Ok(Vec::new()),
        };
        let mut opening = content.bytes(0, self.acknowledged.min(bytes) as usize)?;
        opening.truncate(
            memchr::memchr_iter(b'\n', &opening).take(lines).last().map_or(0, |at| at + 1),
        );
        Ok(opening)
    }

    fn note_sent(&mut self, offset: u64, bytes: &[u8]) {
        if let Some(new) = bytes
            .get((self.mark.length.saturating_sub(offset)) as usize..)
            .filter(|it| !it.is_empty())
        {
            let whole = Some(whole_lines(new))
                .filter(|it| *it > 0 || !self.lines.is_empty())
                .unwrap_or(new.len());
            let room = if self.has_torn_line {
                0
            } else {
                penstock_wire::Generation::LINES - self.lines.len()
            };
            self.lines.extend(line_hashes(&new[..whole]).take(room));
            self.has_torn_line |= !new.ends_with(b"\n");
            self.mark = self.mark.extended(offset, bytes);
        }
    }
}
