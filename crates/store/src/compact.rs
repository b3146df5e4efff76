//! Merges small files that are near each other in time. It changes no row.

use std::collections::BTreeMap;

use penstock_timeline::{Bucket, END, Instant, NULL_TIME, Range};

use crate::{Commit, DataFile, Result, Snapshot, TableWriter, instants, rows_within};

/// Hours share files until together they reach this size. Past it, a late event's repair would
/// rewrite much that it did not touch.
const SHARED_BYTES: u64 = 1 << 20;
/// Fewer files are not worth a commit.
const LEAST_MERGED: usize = 4;
const MOST_MERGED: usize = 256;
const MOST_MERGED_ROWS: u64 = 500_000;
const MOST_MERGED_BYTES: u64 = 16 << 20;
/// Rewriting a file of this size costs no more than opening it.
const TINY_BYTES: u64 = 32 << 10;

/// Files to merge. Their late rows, from before `start`, get a file apart.
pub struct Merge {
    start: Instant,
    files: Vec<DataFile>,
}

impl Snapshot {
    /// The merges that are due among the files that `may_merge`.
    pub fn merges(&self, may_merge: impl Fn(&DataFile) -> bool) -> Vec<Merge> {
        let mut hours: BTreeMap<Instant, Vec<&DataFile>> = BTreeMap::new();
        for file in self.files.iter().filter(|file| file.is_small() && may_merge(file)) {
            let latest = self.times(file).hull().map_or(NULL_TIME, |range| range.end - 1);
            hours.entry(Bucket::hour(self.lake.zone).floor(latest)).or_default().push(file);
        }
        let mut neighbours: Vec<(Instant, Vec<&DataFile>)> = Vec::new();
        let is_light =
            |files: &[&DataFile]| files.iter().map(|it| it.bytes).sum::<u64>() < SHARED_BYTES;
        for (start, files) in hours {
            match neighbours.last_mut() {
                Some((_, earlier)) if is_light(earlier) && is_light(&files) => {
                    earlier.extend(files)
                }
                _ => neighbours.push((start, files)),
            }
        }
        let merge = |(start, files)| Some(Merge { start, files: of_like_size(files)? });
        neighbours.into_iter().filter_map(merge).collect()
    }

    /// Writes the merged files, unless they would be as many. It needs no lock: if a file has been
    /// replaced meanwhile, [`Snapshot::replace`] declines.
    pub fn merge(&self, merge: Merge) -> Result<Option<Merged>> {
        let ranges = [Range::new(NULL_TIME, merge.start), Range::new(merge.start, END)];
        let writers = ranges.map(|_| TableWriter::new(self, &self.spec).unclustered());
        for (sequence, file) in (0..).zip(&merge.files) {
            let has_late_rows = self.times(file).overlaps(ranges[0]);
            for batch in self.read(file)? {
                let batch = batch?;
                let Some(time) = self.spec.time_position().filter(|_| has_late_rows) else {
                    writers[1].push(sequence, batch)?;
                    continue;
                };
                let times = instants(batch.column(time), self.lake.zone);
                for (writer, range) in writers.iter().zip(ranges) {
                    writer.push(sequence, rows_within(&batch, &times, &range.into())?)?;
                }
            }
        }
        let mut add = Vec::new();
        for writer in writers {
            add.extend(writer.finish(1)?.files);
        }
        if add.len() >= merge.files.len() {
            self.discard(&add);
            return Ok(None);
        }
        Ok(Some(Merged { add, remove: merge.files }))
    }

    /// The commit that swaps in those of the `merged` files whose originals are all still live.
    pub fn replace(&self, merged: Vec<Merged>) -> Option<Commit> {
        let mut commit = Commit { changes_data: false, ..self.begin("OPTIMIZE") };
        for Merged { add, remove } in merged {
            if remove.iter().all(|old| self.files.iter().any(|live| live.name == old.name)) {
                commit.add.extend(add);
                commit.remove.extend(remove);
            } else {
                self.discard(&add);
            }
        }
        (!commit.remove.is_empty()).then_some(commit)
    }
}

pub struct Merged {
    add: Vec<DataFile>,
    remove: Vec<DataFile>,
}

/// The first run of files, by size, in which none outweighs all before it by much. So a row is
/// rewritten only as its file multiplies.
fn of_like_size(mut files: Vec<&DataFile>) -> Option<Vec<DataFile>> {
    files.sort_by_key(|file| file.bytes);
    (0..files.len()).find_map(|first| {
        let (mut bytes, mut rows) = (0, 0);
        let fits = |file: &&&DataFile| {
            let is_alike = bytes == 0 || file.bytes <= TINY_BYTES.max(bytes + bytes / 2);
            (bytes, rows) = (bytes + file.bytes, rows + file.rows);
            is_alike && bytes <= MOST_MERGED_BYTES && rows <= MOST_MERGED_ROWS
        };
        let mut run: Vec<DataFile> =
            files[first..].iter().take(MOST_MERGED).take_while(fits).copied().cloned().collect();
        run.sort_by_key(|file| file.time_bounds);
        (run.len() >= LEAST_MERGED).then_some(run)
    })
}
