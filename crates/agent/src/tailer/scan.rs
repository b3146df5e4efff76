//! Finds out which file holds which generation now: by inode where the content still fits, and
//! otherwise by content.

use std::collections::HashMap;

use super::generation::Generation;
use super::recognise::open;
use super::{RETRY, Tailer};
use crate::SECOND;
use crate::listing::{FileId, Found, is_packed_name, list};

/// Content that is in no file is remembered for a while, as its disk may come back.
const LOST_KEPT: i64 = 24 * 3600 * SECOND;
const MAX_LOST_KEPT: usize = 10_000;

impl Generation {
    pub(super) fn place(&mut self, found: &Found, is_first_scan: bool) -> bool {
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
        // A file may be named by another path now, as when its folder is renamed.
        let is_named =
            |it: &mut Generation| unclaimed.get(&it.stamp.file).is_some_and(|found| found.is_named);
        for generation in self.state.unnamed.extract_if(.., is_named) {
            let origin = Generation::new(unclaimed[&generation.stamp.file]).origin;
            self.state.generations.push(Generation { origin, ..generation });
        }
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
