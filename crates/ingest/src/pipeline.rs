//! Files to staged Parquet, on all cores. Threads take turns at reading the next chunk, then each
//! decodes its own and writes whatever files are due.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail, ensure};
use penstock_decode::{Chunker, Decoder, Layout, Piece, Reject, Source, Target};
use penstock_store::threads::{lock, on_threads};
use penstock_store::{LoadedFile, TableWriter, Unfinished};

use crate::content::{self, Continuation, HEAD_BYTES, Hasher};
use crate::rows::{Provenance, RowMaker};
use crate::{Input, LoadReport, Loader, NOTES_SHOWN, RejectNote};

/// A file with this many rejects is judged by the part read so far.
const REJECTS_BEFORE_EARLY_STOP: u64 = 100_000;

/// A file to load: whole, or from where an earlier load of its content ended.
pub(crate) struct Task {
    pub input: Input,
    /// With a `load` of 0, the rest gets a load of its own.
    pub earlier: Option<LoadedFile>,
    pub open: Option<Continuation>,
}

impl Task {
    pub fn new(input: Input) -> Self {
        Task { input, earlier: None, open: None }
    }
}

/// A file that is being loaded, as all threads see it.
struct Reading {
    name: String,
    layout: Arc<Layout>,
    written_at: i64,
    source: String,
    load: i64,
    unfinished_load: i64,
    /// Records and rejects of earlier loads. `max_rejected` is about the whole file.
    earlier: Counts,
    tally: Mutex<Tally>,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    records: u64,
    rejected: u64,
}

#[derive(Default)]
struct Tally {
    body: Counts,
    unfinished: Counts,
    notes: Vec<RejectNote>,
}

/// The sequential part: opens each file in turn, and reads and hashes it.
struct Feed<'a> {
    loader: &'a Loader<'a>,
    target: &'a Target,
    tasks: std::vec::IntoIter<Task>,
    current: Option<OpenFile>,
    files: Vec<(Arc<Reading>, LoadedFile)>,
    last_load: i64,
    sequence: u64,
}

struct OpenFile {
    reading: Arc<Reading>,
    entry: LoadedFile,
    source: Source,
    hasher: Hasher,
    progress_left: u64,
}

/// Writes the tasks' rows and rejects, and returns their ledger entries.
pub(crate) fn run(
    loader: &Loader,
    tasks: Vec<Task>,
    maker: &RowMaker,
    [rows, rejects]: [&TableWriter; 2],
    last_load: &mut i64,
    report: &mut LoadReport,
) -> Result<Vec<LoadedFile>> {
    let target = &Target::of(loader.table, maker.zone);
    let total = tasks.iter().map(|task| task.input.stamp.size).sum();
    loader.progress.start(&format!("loading {}", loader.table.name), total);
    let (tasks, files) = (tasks.into_iter(), Vec::new());
    let feed = Mutex::new(Feed {
        loader,
        target,
        tasks,
        current: None,
        files,
        last_load: *last_load,
        sequence: 0,
    });
    let has_failed = AtomicBool::new(false);
    let work = || {
        let (mut buffer, mut current) = (Vec::new(), None::<(Arc<Reading>, Decoder)>);
        while !has_failed.load(Ordering::Relaxed) {
            ensure!(!(loader.is_stopped)(), "the load was stopped");
            let Some((file, piece, sequence)) = lock(&feed).next(&mut buffer)? else { break };
            current.take_if(|(earlier, _)| !Arc::ptr_eq(earlier, &file));
            let (_, decoder) = current.get_or_insert_with(|| {
                (file.clone(), Decoder::new(target, &file.layout, file.written_at))
            });
            let decoded = decoder.decode(&piece, &buffer).with_context(|| file.name.clone())?;
            let is_unfinished = matches!(piece, Piece::Text(chunk) if chunk.unfinished);
            let load = if is_unfinished { file.unfinished_load } else { file.load };
            let provenance = Provenance { source: &file.source, load, sequence };
            let (batch, rejected) = maker.rows(decoded, &provenance)?;
            file.count(batch.num_rows(), &rejected, is_unfinished);
            file.check_rejects(loader, REJECTS_BEFORE_EARLY_STOP)?;
            rows.push(sequence, batch)?;
            if !rejected.is_empty() {
                rejects.push(sequence, maker.rejects(&rejected, &provenance)?)?;
            }
        }
        anyhow::Ok(())
    };
    on_threads(loader.threads, || {
        work().inspect_err(|_| has_failed.store(true, Ordering::Relaxed))
    })?;

    let mut feed = lock(&feed);
    *last_load = feed.last_load;
    let conclude = |(file, entry): (Arc<Reading>, LoadedFile)| {
        file.check_rejects(loader, 0)?;
        let Tally { body, unfinished, notes } = &*lock(&file.tally);
        report.files += 1;
        report.rejected += body.rejected + unfinished.rejected;
        report.accepted += body.records + unfinished.records - body.rejected - unfinished.rejected;
        report
            .first_rejects
            .extend(notes.iter().take(NOTES_SHOWN - report.first_rejects.len()).cloned());
        Ok(LoadedFile {
            records: entry.records + body.records,
            rejected: entry.rejected + body.rejected,
            ..entry
        })
    };
    feed.files.drain(..).map(conclude).collect()
}

impl Reading {
    fn count(&self, accepted: usize, rejects: &[Reject], is_unfinished: bool) {
        let Tally { body, unfinished, notes } = &mut *lock(&self.tally);
        let counts = if is_unfinished { unfinished } else { body };
        counts.records += (accepted + rejects.len()) as u64;
        counts.rejected += rejects.len() as u64;
        let note = |it: &Reject| RejectNote {
            source: self.name.clone(),
            line: it.line,
            reason: it.reason.clone(),
        };
        notes.extend(rejects.iter().take(NOTES_SHOWN).map(note));
        notes.sort_by_key(|note| note.line);
        notes.truncate(NOTES_SHOWN);
    }

    fn check_rejects(&self, loader: &Loader, at_least: u64) -> Result<()> {
        // An unfinished last record may be one that is still being written.
        let Tally { body, unfinished, notes } = &*lock(&self.tally);
        let records =
            self.earlier.records + body.records + unfinished.records - unfinished.rejected;
        let (rejected, limit) = (self.earlier.rejected + body.rejected, loader.table.max_rejected);
        if body.rejected > at_least && limit.is_exceeded(rejected, records) {
            let notes: String = notes.iter().map(|note| format!("\n  {note}")).collect();
            bail!(
                "{rejected} of the {records} records read from {} were rejected, which is over \
                 max_rejected = '{limit}', so nothing was loaded{notes}\n\
                 help: check the table's format and columns, or raise max_rejected",
                self.name
            );
        }
        Ok(())
    }
}

impl Feed<'_> {
    fn next(&mut self, buffer: &mut Vec<u8>) -> Result<Option<(Arc<Reading>, Piece, u64)>> {
        loop {
            let mut file = match self.current.take() {
                Some(file) => file,
                None => {
                    let Some(task) = self.tasks.next() else { return Ok(None) };
                    let name = task.input.name.clone();
                    self.open(task).context(name)?
                }
            };
            let piece = file.next(buffer).with_context(|| file.reading.name.clone())?;
            let step = match &piece {
                Some(Piece::Text(chunk)) => file.progress_left.min(chunk.length as u64),
                Some(Piece::Rows { .. }) => 0,
                None => file.progress_left,
            };
            file.progress_left -= step;
            self.loader.progress.advance(step);
            match piece {
                Some(piece) => {
                    self.sequence += 1;
                    return Ok(Some((
                        self.current.insert(file).reading.clone(),
                        piece,
                        self.sequence,
                    )));
                }
                None => self.files.push((file.reading, file.entry)),
            }
        }
    }

    fn open(&mut self, Task { input, earlier, open }: Task) -> Result<OpenFile> {
        let layout = Arc::new(Layout::of_file(&input.path, self.target)?);
        self.last_load += 2;
        let fresh = LoadedFile {
            source: input.name.clone(),
            load: self.last_load - 1,
            ..LoadedFile::default()
        };
        let (mut entry, source, hasher) = match (earlier, &*layout) {
            (Some(_), Layout::Parquet) => {
                bail!("bytes were added after the end of the Parquet data")
            }
            (None, Layout::Parquet) => {
                let (head, body) = content::whole(&input.path)?;
                (
                    LoadedFile { head, body, ..fresh },
                    Source::open(&input.path, &layout)?,
                    Hasher::default(),
                )
            }
            (None, _) => {
                let hasher = Hasher::default();
                (
                    LoadedFile { body: hasher.digest(), ..fresh },
                    Source::open(&input.path, &layout)?,
                    hasher,
                )
            }
            (Some(entry), _) => {
                let reopen = || content::continuation(&input.path, &entry).transpose();
                let open = open
                    .map(Ok)
                    .or_else(reopen)
                    .context("it changed while being loaded; try again")??;
                let chunker =
                    Chunker::new(open.rest, layout.clone(), entry.body.length, entry.lines);
                let load = if entry.load == 0 { fresh.load } else { entry.load };
                (LoadedFile { load, ..entry }, Source::Text(chunker), open.hasher)
            }
        };
        (entry.path, entry.stamp, entry.unfinished) =
            ((!input.is_transient).then(|| input.name.clone()), input.stamp, None);
        let reading = Reading {
            written_at: input.written_at(),
            name: input.name,
            layout,
            source: entry.source.clone(),
            load: entry.load,
            unfinished_load: self.last_load,
            earlier: Counts { records: entry.records, rejected: entry.rejected },
            tally: Mutex::default(),
        };
        Ok(OpenFile {
            reading: Arc::new(reading),
            entry,
            source,
            hasher,
            progress_left: input.stamp.size,
        })
    }
}

impl OpenFile {
    /// Reads the next piece, and keeps the ledger entry up with it.
    fn next(&mut self, buffer: &mut Vec<u8>) -> Result<Option<Piece>> {
        let piece = self.source.next(buffer)?;
        if let (Some(Piece::Text(chunk)), Source::Text(chunker)) = (&piece, &self.source) {
            let bytes = &buffer[..chunk.length];
            let head = if chunk.offset == 0 { bytes.len().min(HEAD_BYTES) } else { 0 };
            if head > 0 {
                self.hasher.add(&bytes[..head]);
                self.entry.head = self.hasher.digest();
            }
            self.hasher.add(&bytes[head..]);
            if chunk.unfinished {
                self.entry.unfinished = Some(Unfinished {
                    through: self.hasher.digest(),
                    load: self.reading.unfinished_load,
                });
            } else {
                (self.entry.body, self.entry.lines) = (self.hasher.digest(), chunker.lines());
            }
        }
        Ok(piece)
    }
}
