//! Decides what each input file is: known, grown, rotated, corrected or new.

use std::collections::{BTreeSet, HashMap, HashSet};

use anyhow::{Context, Result, bail};
use penstock_project::{Format, OnChange};
use penstock_store::{Digest, LoadedFile, Stamp};

use crate::content::{self, Continuation};
use crate::input::{self, Input};
use crate::pipeline::Task;
use crate::{Loader, Selection, Skipped, rotation};

/// Past this size a checked file stays open, so that its start is not read twice.
const KEEP_OPEN_BYTES: u64 = 64 << 20;

#[derive(Default)]
pub(crate) struct Plan {
    /// The ledger's files afterwards, but for those that the tasks will give.
    pub files: Vec<LoadedFile>,
    pub tasks: Vec<Task>,
    /// The loads whose rows are to go.
    pub dropped: Vec<i64>,
    pub skipped: Vec<Skipped>,
}

/// What is known so far about where an entry's content is.
#[derive(Clone, Copy, PartialEq)]
enum Whereabouts {
    Unexamined,
    /// Its path is gone or holds something else.
    Displaced,
    Found,
    /// A task takes its place, or its rows are being replaced.
    Superseded,
}

struct Matcher<'a> {
    loader: &'a Loader<'a>,
    selection: Selection,
    entries: Vec<LoadedFile>,
    whereabouts: Vec<Whereabouts>,
    /// The names of files that are accounted for.
    claimed: HashSet<String>,
    plan: Plan,
}

pub(crate) fn plan(
    loader: &Loader,
    known: &[LoadedFile],
    inputs: Vec<Input>,
    selection: Selection,
) -> Result<Plan> {
    let mut matcher = Matcher {
        loader,
        selection,
        entries: known.to_vec(),
        whereabouts: vec![Whereabouts::Unexamined; known.len()],
        claimed: HashSet::new(),
        plan: Plan::default(),
    };
    let unknown = matcher.match_in_place(input::distinct(inputs))?;
    if selection == Selection::Pattern {
        matcher.follow_rotated()?;
    }
    let unknown = matcher.match_by_content(unknown)?;
    let unknown = matcher.without_rotating_copies(unknown)?;
    matcher.search_siblings(&unknown)?;
    unknown.into_iter().try_for_each(|input| matcher.take_as_new(input))?;

    Ok(matcher.conclude())
}

fn is_log(loader: &Loader) -> bool {
    loader.table.input.format.is_some_and(Format::is_log) || loader.table.is_feed()
}

impl Matcher<'_> {
    /// Settles the inputs that are unchanged or still hold what was loaded from their path.
    fn match_in_place(&mut self, inputs: Vec<Input>) -> Result<Vec<Input>> {
        let located = || {
            self.entries
                .iter()
                .zip(0..)
                .filter_map(|(entry, at)| Some((entry, entry.path.clone()?, at)))
        };
        let by_stamp: HashMap<Stamp, usize> =
            located().map(|(entry, _, at)| (entry.stamp, at)).collect();
        let by_path: HashMap<String, usize> = located().map(|(_, path, at)| (path, at)).collect();
        let mut unknown = Vec::new();
        for input in inputs {
            if let Some(&at) =
                by_stamp.get(&input.stamp).filter(|&&at| input.has_stamp(&self.entries[at].stamp))
            {
                self.adopt(at, &input, None);
                continue;
            }
            input::wait_out_tick(&input.stamp);
            let known = by_path.get(&input.name).filter(|_| !input.is_transient);
            if known.map(|&at| self.examine(at, &input)).transpose()? == Some(true) {
                continue;
            }
            if !content::head(&input.path).with_context(|| input.name.clone())?.is_empty() {
                unknown.push(input);
            } else if let Some(&at) = known.filter(|_| self.replaces()) {
                self.drop_rows(at);
            }
        }
        Ok(unknown)
    }

    /// A rotated file may have left the pattern, and may still be written to.
    fn follow_rotated(&mut self) -> Result<()> {
        let is_watched = self.loader.folder.matcher(&self.loader.table.files)?;
        for at in 0..self.entries.len() {
            let entry = &self.entries[at];
            let was_sought = entry.stamp == Stamp::default();
            if self.whereabouts[at] == Whereabouts::Unexamined
                && let Some(path) =
                    entry.path.as_ref().filter(|_| !was_sought && is_watched(&entry.source))
            {
                match self.loader.folder.find(path)? {
                    Some(input) if input.has_stamp(&entry.stamp) => self.adopt(at, &input, None),
                    Some(input) => drop(self.examine(at, &input)?),
                    None => self.whereabouts[at] = Whereabouts::Displaced,
                }
            }
        }
        Ok(())
    }

    /// Settles the inputs that hold known content under a new name.
    fn match_by_content(&mut self, inputs: Vec<Input>) -> Result<Vec<Input>> {
        if self.entries.is_empty() {
            return Ok(inputs);
        }
        let mut by_head: HashMap<Digest, Vec<usize>> = HashMap::new();
        // A header alone is what any number of files start with.
        for (at, entry) in self
            .entries
            .iter()
            .enumerate()
            .filter(|(_, it)| it.records > 0 || it.unfinished.is_some())
        {
            by_head.entry(entry.head.clone()).or_default().push(at);
        }
        let lengths: BTreeSet<u64> = by_head.keys().map(|head| head.length).collect();
        let mut unknown = Vec::new();
        for input in inputs {
            let heads =
                content::head_digests(&content::head(&input.path)?, lengths.iter().copied());
            let mut candidates: Vec<usize> =
                heads.iter().filter_map(|it| by_head.get(it)).flatten().copied().collect();
            candidates.sort_by_key(|&at| std::cmp::Reverse(self.entries[at].content().length));
            if !self.match_candidates(&input, &candidates)? {
                unknown.push(input);
            }
        }
        Ok(unknown)
    }

    fn match_candidates(&mut self, input: &Input, candidates: &[usize]) -> Result<bool> {
        let mut original = None;
        for &at in candidates {
            let Some(continuation) = self.continuation(at, input)? else { continue };
            if !input.is_transient && !self.is_in_place(at)? {
                self.adopt(at, input, Some(continuation));
                return Ok(true);
            }
            original = original.or(Some((at, continuation)));
        }
        let skips_copies = !matches!(
            self.selection,
            Selection::Pattern | Selection::Named(Some(OnChange::Append))
        );
        let Some((at, continuation)) = original.filter(|_| skips_copies) else { return Ok(false) };
        self.claimed.insert(input.name.clone());
        self.note_skipped(at, input, continuation.has_grown);
        if continuation.has_grown {
            // The rest is the copy's own: it gets an entry, and a load, beside the original's.
            let entry =
                LoadedFile { source: input.name.clone(), load: 0, ..self.entries[at].clone() };
            self.resume(entry, input, continuation);
        }
        Ok(true)
    }

    /// Rotation may copy or compress a file before it empties or deletes it. Such a copy is left
    /// for later, when its content is nowhere else.
    fn without_rotating_copies(&mut self, inputs: Vec<Input>) -> Result<Vec<Input>> {
        let names: HashSet<String> = inputs.iter().map(|input| input.name.clone()).collect();
        let mut kept = Vec::new();
        'inputs: for input in inputs {
            for original in rotation::originals(&input.name)
                .filter(|it| names.contains(*it) || self.claimed.contains(*it))
            {
                if content::is_start_of(&input.path, &self.loader.folder.root.join(original))? {
                    let (file, loaded_as) = (input.name.clone(), original.into());
                    self.plan.skipped.push(Skipped { file, loaded_as, partly: false });
                    continue 'inputs;
                }
            }
            kept.push(input);
        }
        Ok(kept)
    }

    fn replaces(&self) -> bool {
        self.loader.on_change(self.selection) == Some(OnChange::Replace)
    }

    /// Finishes displaced content that rotation has moved out of the pattern's sight.
    fn search_siblings(&mut self, unknown: &[Input]) -> Result<()> {
        if self.replaces() {
            return Ok(());
        }
        for at in 0..self.entries.len() {
            if self.whereabouts[at] != Whereabouts::Displaced {
                continue;
            }
            // A log is never corrected, so the file that it was is worth a look under any name.
            let inode = is_log(self.loader).then_some(self.entries[at].stamp.inode);
            for path in
                rotation::siblings(&self.loader.folder.root.join(&self.entries[at].source), inode)
            {
                let is_free = |it: &Input| {
                    !self.claimed.contains(&it.name)
                        && unknown.iter().all(|other| other.name != it.name)
                };
                if let Some(sibling) = self.loader.folder.find(path)?.filter(is_free)
                    && self.examine(at, &sibling)?
                {
                    break;
                }
            }
        }
        Ok(())
    }

    fn take_as_new(&mut self, input: Input) -> Result<()> {
        let was_here = |at: &usize| {
            self.whereabouts[*at] == Whereabouts::Displaced
                && self.entries[*at].path.as_ref() == Some(&input.name)
        };
        if let Some(at) = (0..self.entries.len()).find(was_here) {
            let default = is_log(self.loader).then_some(OnChange::Append);
            match self.loader.on_change(self.selection).or(default) {
                Some(OnChange::Append) => self.entries[at].path = None,
                Some(OnChange::Replace) => self.drop_rows(at),
                None => bail!(
                    "{name} holds other content than was loaded from it, and Penstock cannot tell a \
                     correction from new events\n\
                     help: to swap its rows, run `penstock load {table} {name} --replace`; to keep \
                     them and add these, use `--append`\n\
                     help: to decide for good, set on_change = 'replace' or on_change = 'append' on the table",
                    name = input.name,
                    table = self.loader.table.name,
                ),
            }
        }
        self.plan.tasks.push(Task::new(input));
        Ok(())
    }

    fn drop_rows(&mut self, at: usize) {
        self.plan.dropped.extend(self.entries[at].loads());
        self.whereabouts[at] = Whereabouts::Superseded;
    }

    /// Settles the entries whose content was not found anywhere.
    fn conclude(mut self) -> Plan {
        for at in 0..self.entries.len() {
            if self.whereabouts[at] == Whereabouts::Displaced {
                let (replaces, entry) = (self.replaces(), &mut self.entries[at]);
                match entry.path.as_ref().filter(|path| self.claimed.contains(*path)) {
                    Some(path) if replaces && *path == entry.source => self.drop_rows(at),
                    // Its path is kept, so that a corrected file put there is not taken for new events.
                    None if !is_log(self.loader) => entry.stamp = Stamp::default(),
                    _ => entry.path = None,
                }
            }
        }
        let kept = self
            .entries
            .into_iter()
            .zip(self.whereabouts)
            .filter(|(_, it)| *it != Whereabouts::Superseded);
        Plan { files: kept.map(|(entry, _)| entry).collect(), ..self.plan }
    }

    fn continuation(&self, at: usize, input: &Input) -> Result<Option<Continuation>> {
        content::continuation(&input.path, &self.entries[at]).with_context(|| input.name.clone())
    }

    /// Looks for an entry's content in `input`, and notes what it finds.
    fn examine(&mut self, at: usize, input: &Input) -> Result<bool> {
        let continuation = self.continuation(at, input)?;
        let holds = continuation.is_some();
        match continuation {
            Some(continuation) => self.adopt(at, input, Some(continuation)),
            None => self.whereabouts[at] = Whereabouts::Displaced,
        }
        Ok(holds)
    }

    /// Whether some other file still holds an entry's content.
    fn is_in_place(&self, at: usize) -> Result<bool> {
        let entry = &self.entries[at];
        Ok(match (self.whereabouts[at], &entry.path) {
            (Whereabouts::Found | Whereabouts::Superseded, _) => true,
            (Whereabouts::Displaced, _) | (_, None) => false,
            (Whereabouts::Unexamined, Some(path)) => match self.loader.folder.find(path)? {
                Some(file) => {
                    file.has_stamp(&entry.stamp) || self.continuation(at, &file)?.is_some()
                }
                None => false,
            },
        })
    }

    /// Records that `input` is where an entry's content lives now, and loads any that is new.
    fn adopt(&mut self, at: usize, input: &Input, continuation: Option<Continuation>) {
        self.claimed.insert(input.name.clone());
        let grown = continuation.filter(|continuation| continuation.has_grown);
        self.note_skipped(at, input, grown.is_some());
        let entry = &mut self.entries[at];
        (entry.path, entry.stamp) = (Some(input.name.clone()), input.stamp);
        self.whereabouts[at] =
            if grown.is_some() { Whereabouts::Superseded } else { Whereabouts::Found };
        if let Some(continuation) = grown {
            self.resume(self.entries[at].clone(), input, continuation);
        }
    }

    fn resume(&mut self, entry: LoadedFile, input: &Input, continuation: Continuation) {
        self.plan.dropped.extend(entry.unfinished.as_ref().map(|unfinished| unfinished.load));
        let open = (entry.body.length > KEEP_OPEN_BYTES).then_some(continuation);
        self.plan.tasks.push(Task { input: input.clone(), earlier: Some(entry), open });
    }

    fn note_skipped(&mut self, at: usize, input: &Input, partly: bool) {
        let loaded_as = self.entries[at].source.clone();
        self.plan.skipped.push(Skipped { file: input.name.clone(), loaded_as, partly });
    }
}
