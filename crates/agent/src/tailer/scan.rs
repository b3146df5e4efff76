//! Finds out which file holds which generation now: by inode where the content still fits, and
//! otherwise by content.

use std::collections::HashMap;
use std::io::{self, ErrorKind};

use super::generation::{Generation, line_hashes};
use super::{RETRY, Tailer};
use crate::SECOND;
use crate::content::{Content, Mark};
use crate::framing::whole_lines;
use crate::listing::{FileId, Found, Stamp, is_packed_name, list, may_be_rotation};

/// Content that is in no file is remembered for a while, as its disk may come back.
const LOST_KEPT: i64 = 24 * 3600 * SECOND;
const MAX_LOST_KEPT: usize = 10_000;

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
    fn place(&mut self, found: &Found, is_first_scan: bool) -> bool {
        let is_same = self.stamp == found.stamp && self.lost_at.is_none();
        let has_changed = !is_same || self.path != found.path;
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
                    || may_be_rotation(&found.path, &self.origin)
                    || self.lines.len() > 1
            }
        }
    }
}

impl Tailer {
    pub fn scan(&mut self, now: i64) {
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
        // An original comes before the copies that may have been made of it.
        let mut others: Vec<&Found> = unclaimed.into_values().collect();
        others.sort_by_key(|it| (is_packed_name(&it.path), it.path.len(), &it.path));
        for found in others.into_iter().filter(|it| it.stamp.size > 0) {
            if !self.passed_over.contains_key(&found.stamp.file)
                && let Err(error) = self.find_by_content(found, now)
                && (found.is_named || found.base.is_some() && found.stamp.modified >= self.state.since)
                // It is most likely being compressed.
                && !(is_packed_name(&found.path) && self.has_original(found))
            {
                self.scan_errors.push(format!("{}: {error}", found.path));
            }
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

    fn find_by_content(&mut self, found: &Found, now: i64) -> io::Result<()> {
        let Some(mut content) = open(found)? else {
            self.must_scan = true;
            return Ok(());
        };
        let head = content.bytes(0, Mark::END_BYTES)?;
        let is_wanted =
            found.is_named || found.base.is_some() && found.stamp.modified >= self.state.since;
        let at = match self.continued_in(found, &mut content, &head, now)? {
            Some(at) => at,
            None if !is_wanted => {
                self.passed_over.insert(found.stamp.file, found.stamp);
                return Ok(());
            }
            None if content.length()? == 0 || self.is_copy(found, &mut content)? => return Ok(()),
            None => {
                self.state.generations.push(Generation::new(found));
                self.state.generations.len() - 1
            }
        };
        let has_room = self.state.generations.len() <= self.open_limit && !content.is_packed();
        let generation = &mut self.state.generations[at];
        generation.content = has_room.then_some(content);
        generation.place(found, true);
        self.is_unsaved = true;
        Ok(())
    }

    /// The generation without a file whose content this is.
    fn continued_in(
        &mut self,
        found: &Found,
        content: &mut Content,
        head: &[u8],
        now: i64,
    ) -> io::Result<Option<usize>> {
        let generations = &mut self.state.generations;
        let is_adrift =
            |it: &Generation| (it.lost_at.is_some() || it.is_unlisted) && it.mark.length > 0;
        let mut adrift: Vec<usize> =
            (0..generations.len()).filter(|at| is_adrift(&generations[*at])).collect();
        adrift.sort_by_key(|at| std::cmp::Reverse((generations[*at].mark.length, *at)));
        for &at in &adrift {
            let generation = &generations[at];
            if generation.mark.starts(head)
                && generation.may_be_in(found, now)
                && generation.mark.fits(content)?
            {
                // A compressed file must be whole.
                return content.length().map(|_| Some(at));
            }
        }
        // Lines that were written between a copy and its truncation may have been sent.
        let start = content.bytes(0, 64 << 10)?;
        let lines: Vec<u32> = line_hashes(&start[..whole_lines(&start)])
            .take(penstock_wire::Generation::LINES)
            .collect();
        for at in adrift {
            let generation = &mut generations[at];
            if generation.was_overwritten
                && found.stamp.modified >= self.state.since
                && may_be_rotation(&found.path, &generation.origin)
                && penstock_wire::Generation::agreement(&generation.lines, &lines) > Some(0)
                && let length = content.length()?
                && length < generation.mark.length
            {
                generation.mark = Mark::of(content, length)?;
                return Ok(Some(at));
            }
        }
        Ok(None)
    }

    fn has_original(&self, found: &Found) -> bool {
        let is_packed_as = |it: &Generation| {
            found.path.strip_prefix(&it.path).is_some_and(|it| matches!(it, ".gz" | ".zst"))
        };
        self.state.generations.iter().any(|it| it.lost_at.is_none() && is_packed_as(it))
    }

    /// Whether it is so far a copy of a file that is being followed, as it is for a moment during
    /// rotation. Then it is looked at again in every scan.
    fn is_copy(&mut self, found: &Found, copy: &mut Content) -> io::Result<bool> {
        for original in
            self.state.generations.iter().filter(|it| it.lost_at.is_none() && !it.is_unlisted)
        {
            if found.stamp.file.born < original.stamp.file.born
                || !may_be_rotation(&found.path, &original.path)
            {
                continue;
            }
            let length = copy.length()?;
            let mark = Mark::of(copy, length)?;
            let mut content = Content::open(&original.path).ok();
            if content.as_mut().map(|it| mark.fits(it)).transpose()? == Some(true) {
                return Ok(true);
            }
            // It may have been truncated or deleted since this scan has placed it.
            let is_there = |it: &mut Content| {
                io::Result::Ok(
                    Stamp::of(&it.metadata()?).file == original.stamp.file
                        && original.mark.fits(it)?,
                )
            };
            if content.as_mut().map(is_there).transpose()? != Some(true) {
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
        state.gone.extend(
            state
                .generations
                .extract_if(.., is_forgotten)
                .filter(|it| it.mark.length > 0)
                .map(|it| it.id),
        );
        state.gone.drain(..state.gone.len().saturating_sub(MAX_LOST_KEPT));
    }
}
