//! Finds out which file holds which generation now: by inode where the content still fits, and
//! otherwise by content.

use std::collections::HashMap;
use std::io::{self, ErrorKind};

use super::generation::{Generation, line_hashes};
use super::{RETRY, Tailer};
use crate::SECOND;
use crate::content::{Content, Mark};
use crate::framing::whole_lines;
use crate::listing::{FileId, Found, Stamp, is_packed_name, list};

/// Content that is in no file is remembered for a while, as its disk may come back.
const LOST_KEPT: i64 = 24 * 3600 * SECOND;
const MAX_LOST_KEPT: usize = 10_000;
const TRUNCATION_AWAITED: i64 = 3 * SECOND;

/// `None` if the file has been replaced since it was listed.
fn open(found: &Found) -> io::Result<Option<Content>> {
    match Content::open(&found.path) {
        Ok(content) => {
            Ok((Stamp::of(&content.metadata()?).file == found.stamp.file).then_some(content))
        }
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error),
    }
}

impl Generation {
    fn is_adrift(&self) -> bool {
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

    fn place(&mut self, found: &Found, is_first_scan: bool) -> bool {
        let is_same = self.stamp == found.stamp && self.lost_at.is_none();
        // The file that it is a rotation of may have been missing when it was first seen.
        let origin = found
            .base
            .as_ref()
            .filter(|it| self.origin.len() > it.len() && self.origin.starts_with(*it));
        let has_changed = !is_same || self.path != found.path || origin.is_some();
        origin.inspect(|it| self.origin.clone_from(it));
        if !is_same || (has_changed || is_first_scan) && !self.is_done {
            self.wake();
        }
        (self.stamp, self.input, self.lost_at) = (found.stamp, found.input, None);
        (self.is_unlisted, self.was_overwritten) = (false, false);
        self.path.clone_from(&found.path);
        has_changed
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
    pub fn scan(&mut self, now: i64) {
        self.scan_at = None;
        let is_first = self.watched.is_empty();
        let known = self.state.generations.iter();
        let listing =
            list(&self.inputs, known.map(|it| (&*it.origin, it.input, it.stamp.file.inode)));
        (self.must_scan, self.scan_errors, self.folders) = (false, listing.errors, listing.folders);
        let mut unclaimed: HashMap<FileId, &Found> =
            listing.found.iter().map(|it| (it.stamp.file, it)).collect();
        self.passed_over
            .retain(|file, stamp| unclaimed.get(file).is_some_and(|it| it.stamp == *stamp));
        let known = self.state.generations.len();
        for at in 0..known {
            self.find_by_inode(at, &mut unclaimed, is_first, now);
        }
        let mut others: Vec<&Found> =
            unclaimed.into_values().filter(|it| it.stamp.size > 0).collect();
        // An original comes before the copies that may have been made of it.
        others.sort_by_key(|it| (is_packed_name(&it.path), it.path.len(), &it.path));
        others.retain(|it| !self.passed_over.contains_key(&it.stamp.file));
        if self.state.generations.iter().any(Generation::is_adrift) {
            others.retain(|found| {
                !self.examine(found, |it, content| it.continued_in(found, content, now))
            });
        }
        for found in others {
            self.examine(found, |it, content| it.started_in(found, content, now));
        }
        self.state.generations[known..].sort_by_key(|it| (!it.is_rotated(), it.stamp.modified));
        self.forget(now);

        let present =
            self.state.generations.iter().enumerate().filter(|(_, it)| it.lost_at.is_none());
        let positions: HashMap<FileId, usize> =
            present.map(|(at, it)| (it.stamp.file, at)).collect();
        self.watched.clear();
        for found in listing.found {
            let at = positions.get(&found.stamp.file).copied();
            self.watched
                .extend(found.target.into_iter().chain([found.path.into()]).map(|path| (path, at)));
        }
        self.through();
        if self.goal_at.is_none() && self.scan_errors.is_empty() && !self.must_scan {
            self.goal_at = Some(now);
            for generation in self.state.generations.iter_mut().filter(|it| it.due_at.is_some()) {
                let is_packed = is_packed_name(&generation.path) || generation.is_unlisted;
                generation.owed = Some(if is_packed { u64::MAX } else { generation.stamp.size });
            }
        }
    }

    fn find_by_inode(
        &mut self,
        at: usize,
        unclaimed: &mut HashMap<FileId, &Found>,
        is_first: bool,
        now: i64,
    ) {
        let generation = &mut self.state.generations[at];
        let was_lost = generation.lost_at.is_some();
        let Some(found) =
            unclaimed.get(&generation.stamp.file).copied().filter(|_| !generation.was_overwritten)
        else {
            if generation.content.is_some() && !generation.is_unlisted {
                (generation.is_unlisted, generation.due_at) = (true, Some(0));
            } else if generation.content.is_none() && !was_lost {
                generation.lose(now);
                self.is_unsaved = true;
                self.passed_over.clear();
            }
            return;
        };
        let mut fits = || match &mut generation.content {
            _ if found.stamp == generation.stamp && !was_lost => Ok(Some(true)),
            Some(content) => generation.mark.fits(content).map(Some),
            None => open(found)?.map(|mut it| generation.mark.fits(&mut it)).transpose(),
        };
        match fits() {
            Ok(Some(false)) => {
                generation.lose(now);
                (generation.was_overwritten, self.is_unsaved) = (true, true);
                return self.passed_over.clear();
            }
            Ok(Some(true)) => self.is_unsaved |= generation.place(found, is_first),
            Ok(None) => self.must_scan = true,
            Err(error) => generation.fail(format!("{}: {error}", found.path), now + RETRY),
        }
        unclaimed.remove(&found.stamp.file);
    }

    fn is_wanted(&self, found: &Found) -> bool {
        found.is_named || found.base.is_some() && found.stamp.modified >= self.state.since
    }

    /// Gives the file to the generation that `choose` names. Says whether that has settled it.
    fn examine(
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
    fn continued_in(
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
    fn started_in(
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

    fn forget(&mut self, now: i64) {
        let state = &mut self.state;
        let mut excess = state
            .generations
            .iter()
            .filter(|it| it.lost_at.is_some())
            .count()
            .saturating_sub(MAX_LOST_KEPT);
        let is_forgotten = |it: &mut Generation| {
            let is_spent = it
                .lost_at
                .is_some_and(|at| it.mark.length == 0 || at < now - LOST_KEPT || excess > 0);
            excess = excess.saturating_sub(is_spent.into());
            is_spent
        };
        let name = |it: Generation| {
            Some(penstock_wire::Generation::name(*it.lines.first()?, state.id, it.id))
        };
        state.gone.extend(state.generations.extract_if(.., is_forgotten).filter_map(name));
        state.gone.drain(..state.gone.len().saturating_sub(MAX_LOST_KEPT));
    }
}
