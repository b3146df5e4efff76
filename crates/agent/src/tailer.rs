//! Follows the files of one table, and makes parcels of what is new in them.

mod generation;
mod recognise;
mod scan;

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use anyhow::Result;
use penstock_wire::{Heartbeat, MediaType, Parcel, Refused};
use serde::{Deserialize, Serialize};

use crate::listing::{FileId, Stamp, input_naming};
use crate::{Input, SECOND, StateFolder};
use generation::{Generation, Piece};

/// Of one bundle, before it is compressed.
const BUNDLE_BYTES: usize = 2 << 20;
/// Files with a backlog share a bundle, down to this much each.
const LEAST_SHARE_BYTES: usize = 64 << 10;
const MAX_PARCELS: usize = 2000;
/// A file that was refused or could not be read is tried again after this.
const RETRY: i64 = 5 * SECOND;

pub struct Tailer {
    table: String,
    inputs: Vec<Input>,
    folder: StateFolder,
    state: State,
    /// A last line without its newline is sent too.
    files_are_complete: bool,
    /// The most files that stay open.
    open_limit: usize,
    bundle_bytes: usize,
    /// Files that are not to be shipped, while they stay as they are.
    passed_over: HashMap<FileId, Stamp>,
    /// For each path whose writes matter, the position of its generation if it has one yet.
    watched: HashMap<PathBuf, Option<usize>>,
    pub(crate) folders: BTreeSet<PathBuf>,
    scan_errors: Vec<String>,
    pub(crate) must_scan: bool,
    /// When a file that may be a copy is to be looked at again.
    scan_at: Option<i64>,
    /// The generations in the last bundle, by id, and how far each was sent.
    sent: Vec<(u64, Piece)>,
    /// When the sizes were taken that the generations owe.
    goal_at: Option<i64>,
    through: Option<i64>,
    has_advanced: bool,
    is_unsaved: bool,
}

#[derive(Default, Serialize, Deserialize)]
struct State {
    /// A server tells by this that the state was lost.
    id: u32,
    /// Rotated files that are older than this, and that no pattern names, are not shipped.
    since: i64,
    /// Oldest first.
    generations: Vec<Generation>,
    /// Those that no pattern names any more. They are kept, in case one does again.
    unnamed: Vec<Generation>,
    /// Generations that the server is yet to hear are gone.
    gone: Vec<String>,
}

impl Tailer {
    /// `inputs` are all for one table. `now` is in microseconds, here and below.
    pub fn open(
        inputs: Vec<Input>,
        folder: StateFolder,
        files_are_complete: bool,
        open_limit: usize,
        now: i64,
    ) -> Result<Self> {
        let table = inputs[0].table.clone();
        let stored: Option<State> = folder.read(&table)?;
        let is_unsaved = stored.is_none();
        // A file's time comes from a coarser clock.
        let mut state = stored.unwrap_or(State {
            id: rand::random(),
            since: now - SECOND / 100,
            ..State::default()
        });
        let all = [std::mem::take(&mut state.unnamed), std::mem::take(&mut state.generations)];
        for generation in all.into_iter().flatten() {
            match input_naming(&inputs, &generation.origin) {
                Some(input) => state.generations.push(Generation { input, ..generation }),
                None => state.unnamed.push(generation),
            }
        }
        Ok(Tailer {
            is_unsaved,
            state,
            table,
            inputs,
            folder,
            files_are_complete,
            open_limit,
            bundle_bytes: BUNDLE_BYTES,
            passed_over: HashMap::new(),
            watched: HashMap::new(),
            folders: BTreeSet::new(),
            scan_errors: Vec::new(),
            must_scan: true,
            scan_at: None,
            sent: Vec::new(),
            goal_at: None,
            through: None,
            has_advanced: false,
        })
    }

    pub(crate) fn table(&self) -> &str {
        &self.table
    }

    /// The table's format is CSV, whatever the files are called.
    pub(crate) fn note_csv(&mut self) {
        self.inputs.iter_mut().for_each(|input| input.format = Some(MediaType::Csv));
    }

    pub(crate) fn note_write(&mut self, path: &Path) {
        match self.watched.get(path) {
            Some(Some(at)) => self.state.generations[*at].wake(),
            Some(None) => self.must_scan = true,
            None => {}
        }
    }

    /// When `collect` may next have something, if no file changes.
    pub fn due_at(&self) -> Option<i64> {
        self.state.generations.iter().filter_map(|it| it.due_at).chain(self.scan_at).min()
    }

    /// What to send next. It must be acknowledged before more is collected.
    pub fn collect(&mut self, now: i64) -> Result<Vec<Parcel>> {
        let is_due = |it: &Generation| it.due_at.is_some_and(|at| at <= now);
        let share = self.bundle_bytes
            / self.state.generations.iter().filter(|it| is_due(it)).count().max(1);
        let mut open = self.state.generations.iter().filter(|it| it.content.is_some()).count();
        let (mut parcels, mut bytes, mut must_save) = (Vec::new(), 0, false);
        // For each origin with an older generation that has more: when that is due.
        let mut unfinished = HashMap::new();
        self.sent.clear();
        self.must_scan |= self.scan_at.take_if(|at| *at <= now).is_some();
        for generation in &mut self.state.generations {
            if !is_due(generation) {
                unfinished
                    .extend(generation.awaited_until().map(|at| (generation.origin.clone(), at)));
                continue;
            }
            if bytes + LEAST_SHARE_BYTES > self.bundle_bytes || parcels.len() == MAX_PARCELS {
                break;
            }
            // A keyed table needs a file's lines after those of the file that it has replaced.
            if let Some(at) = unfinished.get(&generation.origin) {
                generation.due_at = Some(*at);
                continue;
            }
            let (lines, input) = (generation.lines.len(), &self.inputs[generation.input]);
            open += usize::from(generation.content.is_none());
            let sender = (self.folder.agent(), self.state.id);
            match generation.read(
                share.max(LEAST_SHARE_BYTES),
                input,
                sender,
                self.files_are_complete,
                now,
            ) {
                Ok(Some((request, piece))) => {
                    if !piece.is_last {
                        unfinished.insert(generation.origin.clone(), 0);
                    }
                    bytes += request.body.len();
                    parcels.push(Parcel::Events(request));
                    self.sent.push((generation.id, piece));
                }
                Ok(None) => {}
                Err(error) => generation.fail(format!("{}: {error}", generation.path), now + RETRY),
            }
            unfinished.extend(generation.awaited_until().map(|at| (generation.origin.clone(), at)));
            // The server must never know more of a generation's first lines than a restart would.
            must_save |= generation.lines.len() > lines;
            self.must_scan |= std::mem::take(&mut generation.has_moved);
            if open > self.open_limit && !generation.is_unlisted {
                (generation.content, open) = (None, open - 1);
            }
        }
        self.is_unsaved |= !parcels.is_empty();
        if must_save {
            self.save()?;
        }
        Ok(parcels)
    }

    /// What was collected last is stored, except for the parcels that were `refused`.
    pub fn acknowledge(&mut self, refused: &[Refused], now: i64) {
        let mut sent: HashMap<u64, (usize, Piece)> =
            self.sent.drain(..).enumerate().map(|(at, (id, piece))| (id, (at, piece))).collect();
        for generation in &mut self.state.generations {
            let Some((at, piece)) = sent.remove(&generation.id) else { continue };
            match refused.iter().find(|it| it.parcel == at) {
                Some(Refused { error, .. }) => {
                    generation.fail(format!("{} is refused: {error}", generation.path), now + RETRY)
                }
                None => {
                    generation.advance(piece);
                    (self.has_advanced, self.is_unsaved) = (true, true);
                }
            }
        }
    }

    /// What was collected last was too large for something on its way, such as a proxy. Says
    /// whether it will be collected again in smaller bundles.
    pub(crate) fn shrink(&mut self) -> bool {
        let can_shrink = self.bundle_bytes > LEAST_SHARE_BYTES;
        if can_shrink {
            self.bundle_bytes /= 2;
            self.state
                .generations
                .iter_mut()
                .filter(|it| self.sent.iter().any(|(id, _)| *id == it.id))
                .for_each(Generation::wake);
        }
        can_shrink
    }

    /// All that was written before this time has been acknowledged.
    pub(crate) fn through(&mut self) -> Option<i64> {
        if self.state.generations.iter().all(|it| it.owed.is_none()) {
            self.through = self.goal_at.take().or(self.through);
        }
        self.through
    }

    pub fn heartbeat(&mut self) -> Heartbeat {
        let through = self.through();
        let mut sender =
            format!("{}:{}", self.folder.agent(), self.inputs[0].files[0]).replace('\n', " ");
        sender.truncate(sender.floor_char_boundary(penstock_wire::MAX_NAME_BYTES));
        Heartbeat {
            sender,
            through,
            is_catching_up: std::mem::take(&mut self.has_advanced) && self.goal_at.is_some(),
            has_ended: false,
            gone: std::mem::take(&mut self.state.gone),
        }
    }

    /// Why some files are not being shipped.
    pub(crate) fn errors(&self) -> BTreeSet<String> {
        let own = self.state.generations.iter().filter_map(|it| it.error.clone());
        own.chain(self.scan_errors.iter().cloned()).collect()
    }

    /// The files that end in a line without its newline, which is held back.
    pub(crate) fn unfinished(&self) -> impl Iterator<Item = &str> {
        self.state
            .generations
            .iter()
            .filter(|it| it.holds_a_line && it.error.is_none())
            .map(|it| &*it.path)
    }

    /// How many files it follows, and about how many of their bytes are unsent.
    pub(crate) fn size(&self) -> (usize, u64) {
        let present = self.state.generations.iter().filter(|it| it.lost_at.is_none());
        (present.clone().count(), present.map(Generation::backlog).sum())
    }

    /// Whether something that it could send is still to come.
    pub(crate) fn has_more(&self) -> bool {
        self.must_scan
            || self.scan_at.is_some()
            || self.state.generations.iter().any(|it| it.due_at.is_some() && it.error.is_none())
    }

    pub fn save(&mut self) -> Result<()> {
        if self.is_unsaved {
            self.folder.write(&self.table, &self.state)?;
            self.is_unsaved = false;
        }
        Ok(())
    }
}
