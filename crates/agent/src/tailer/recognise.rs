//! What a file with an unknown inode is: a generation that has moved, a copy in the making, or new.

use std::io::{self, ErrorKind};

use super::Tailer;
use super::generation::{Generation, line_hashes};
use crate::SECOND;
use crate::content::{Content, Mark};
use crate::framing::whole_lines;
use crate::listing::{Found, Stamp};

/// How long after its copy a file is truncated, at most.
const TRUNCATION_AWAITED: i64 = 3 * SECOND;

/// `None` if the file has been replaced since it was listed.
pub(super) fn open(found: &Found) -> io::Result<Option<Content>> {
    match Content::open(&found.path) {
        Ok(content) => {
            Ok((Stamp::of(&content.metadata()?).file == found.stamp.file).then_some(content))
        }
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

impl Generation {
    pub(super) fn is_adrift(&self) -> bool {
        self.lost_at.is_some() || self.is_unlisted
    }

    /// What another file must start with to be it. If nothing was sent yet, its open file tells.
    fn likeness(&mut self) -> Option<Mark> {
        let mark = match self.content.as_mut().filter(|_| self.mark.length == 0) {
            Some(content) => content.length().and_then(|length| Mark::of(content, length)).ok()?,
            None => self.mark,
        };
        (mark.length > 0).then_some(mark)
    }

    /// Whether a file that starts as it does can be taken for it. A new file at its origin cannot,
    /// once it has been seen to leave; and a single line is too little to know a stranger by.
    fn may_be_in(&self, found: &Found, now: i64) -> bool {
        let is_back = !self.was_overwritten
            && found.stamp.file.inode == self.stamp.file.inode
            && found.path == self.path;
        let has_left = self.was_overwritten
            || self.path != self.origin
            || self.lost_at.is_some_and(|at| at < now);
        match found.path == self.origin {
            true => is_back || !has_left,
            false => {
                found.path == self.path
                    || found.may_be_rotation_of(&self.origin)
                    || self.lines.len() > 1
            }
        }
    }
}

impl Tailer {
    fn is_wanted(&self, found: &Found) -> bool {
        found.is_named || found.base.is_some() && found.stamp.modified >= self.state.since
    }

    /// Gives the file to the generation that `choose` names. Says whether that has settled it.
    pub(super) fn examine(
        &mut self,
        found: &Found,
        choose: impl FnOnce(&mut Self, &mut Content) -> io::Result<Option<usize>>,
    ) -> bool {
        let chosen = open(found)
            .and_then(|content| content.map(|mut it| Ok((choose(self, &mut it)?, it))).transpose());
        match chosen {
            Ok(Some((None, _))) => return false,
            Ok(Some((Some(at), content))) => {
                let has_room =
                    self.state.generations.len() <= self.open_limit && !content.is_packed();
                self.state.generations[at].content = has_room.then_some(content);
                self.state.generations[at].place(found, true);
                self.is_unsaved = true;
            }
            Ok(None) => self.must_scan = true,
            // Beside its original, it is most likely still being compressed.
            Err(_) if !self.is_wanted(found) || self.has_original(found) => {}
            Err(error) => self.scan_errors.push(format!("{}: {error}", found.path)),
        }
        true
    }

    /// The generation without a file whose content this is.
    pub(super) fn continued_in(
        &mut self,
        found: &Found,
        content: &mut Content,
        now: i64,
    ) -> io::Result<Option<usize>> {
        let head = content.bytes(0, Mark::END_BYTES)?;
        let candidates =
            self.state.generations.iter_mut().enumerate().filter(|(_, it)| it.is_adrift());
        let mark = |(at, it): (usize, &mut Generation)| {
            Some((at, it.likeness().filter(|mark| mark.starts(&head) && it.may_be_in(found, now))?))
        };
        let mut marks: Vec<_> = candidates.filter_map(mark).collect();
        marks.sort_by_key(|(_, mark)| mark.length);
        for (at, mark) in marks.into_iter().rev() {
            if mark.fits(content)? {
                // A compressed file must be whole.
                content.length()?;
                return Ok((!self.is_copy(found, content, now)?).then_some(at));
            }
        }
        Ok(None)
    }

    /// A new generation for it, unless it is not wanted or only a copy.
    pub(super) fn started_in(
        &mut self,
        found: &Found,
        content: &mut Content,
        now: i64,
    ) -> io::Result<Option<usize>> {
        let is_foreign = self.is_wanted(found)
            && matches!(
                content.bytes(0, 6)?[..],
                [0xfd, b'7', b'z', b'X', b'Z', 0] | [b'B', b'Z', b'h', _, b'1', b'A']
            );
        if is_foreign {
            tracing::warn!("{} is left out, as only gzip and zstd can be read", found.path);
        }
        if is_foreign || !self.is_wanted(found) {
            self.passed_over.insert(found.stamp.file, found.stamp);
            return Ok(None);
        }
        let length = content.length()?;
        if length == 0 || self.is_copy(found, content, now)? {
            return Ok(None);
        }
        // Lines that were written between a copy and its truncation may have been sent. The copy is
        // then shorter than its generation.
        let generations = &mut self.state.generations;
        for (at, longer) in generations.iter_mut().enumerate().rev() {
            if longer.was_overwritten
                && longer.lost_at >= Some(now - TRUNCATION_AWAITED)
                && length < longer.mark.length
                && found.may_be_rotation_of(&longer.origin)
            {
                let start = content.bytes(0, 1 << 20)?;
                let lines = line_hashes(&start[..whole_lines(&start)]).take(longer.lines.len());
                if penstock_wire::Generation::agreement(&longer.lines, &lines.collect::<Vec<_>>())
                    > Some(usize::from(!start.ends_with(b"\n")))
                {
                    longer.mark = Mark::of(content, length)?;
                    return Ok(Some(at));
                }
            }
        }
        generations.push(Generation::new(found));
        Ok(Some(generations.len() - 1))
    }

    fn has_original(&self, found: &Found) -> bool {
        let is_packed_as = |it: &Generation| {
            found.path.strip_prefix(&it.path).is_some_and(|it| matches!(it, ".gz" | ".zst"))
        };
        self.state.generations.iter().any(|it| it.lost_at.is_none() && is_packed_as(it))
    }

    /// Whether it is so far a copy of a file that is being followed, as it is for a moment during
    /// rotation. Then it is looked at again in every scan.
    fn is_copy(&mut self, found: &Found, copy: &mut Content, now: i64) -> io::Result<bool> {
        // A name such as `app-2.log` may be another program's, so its time decides.
        let doubted_until = found.stamp.modified.min(now) + TRUNCATION_AWAITED;
        if found.base.is_none() && now >= doubted_until {
            return Ok(false);
        }
        for path in &found.originals {
            let mut content = Content::open(path).ok();
            let mark = copy.length().and_then(|length| Mark::of(copy, length))?;
            if content.as_mut().is_some_and(|it| mark.fits(it).unwrap_or(false)) {
                self.scan_at = self.scan_at.or(found.base.is_none().then_some(doubted_until));
                return Ok(true);
            }
            // It may have been truncated or deleted since this scan has placed it.
            let placed = self
                .state
                .generations
                .iter()
                .find(|it| it.path == *path && it.lost_at.is_none() && !it.is_unlisted);
            let is_there = |generation: &Generation| {
                content.is_some_and(|mut it| {
                    it.metadata().is_ok_and(|it| Stamp::of(&it).file == generation.stamp.file)
                        && generation.mark.fits(&mut it).unwrap_or(false)
                })
            };
            if !placed.is_none_or(is_there) {
                self.must_scan = true;
                return Ok(true);
            }
        }
        Ok(false)
    }
}
