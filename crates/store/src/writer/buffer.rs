//! Decides which rows share a file. Files are clustered by time and sized by bytes: an hour that
//! is worth a file gets its own, and quiet hours share one. Sizes are of rows in memory.

use std::collections::BTreeMap;

use arrow::array::RecordBatch;
use arrow::buffer::ScalarBuffer;
use penstock_timeline::{END, Instant, NULL_TIME, Range, RangeSet, Zone};

use crate::time::Hours;
use crate::{Result, TableSpec, instants, rows_within};

const BUFFER_BYTES: usize = 96 << 20;
const MIN_FILE_BYTES: usize = 4 << 20;
const MAX_FILE_BYTES: usize = 64 << 20;
/// However scattered the rows are, what they touched is remembered in this many ranges.
const MAX_TOUCHED_RANGES: usize = 1024;

/// A batch, or the part of it that lies in `range`.
#[derive(Clone)]
pub(super) struct Piece {
    sequence: u64,
    batch: RecordBatch,
    bytes: usize,
    times: ScalarBuffer<Instant>,
    range: Range,
    is_whole: bool,
}

impl Piece {
    pub fn new(
        sequence: u64,
        batch: RecordBatch,
        spec: &TableSpec,
        zone: Zone,
        is_clustered: bool,
    ) -> (Piece, Hours) {
        let data = batch.columns().iter().map(|column| column.to_data());
        let bytes = data.map(|data| data.get_slice_memory_size().unwrap_or(0)).sum::<usize>();
        let times = spec.time_position().map(|at| instants(batch.column(at), zone));
        let mut hours = match &times {
            Some(times) => Hours::of(times, bytes.div_ceil(times.len()), zone),
            None => Hours { touched: RangeSet::all(), ..Hours::default() },
        };
        if times.is_none() || !is_clustered {
            hours.sizes = [(NULL_TIME, bytes)].into();
        }
        let range = hours.touched.hull().unwrap_or(Range::ALL);
        let times = times.unwrap_or_else(|| Vec::new().into());
        (Piece { sequence, batch, bytes, times, range, is_whole: true }, hours)
    }

    fn within(&self, range: Range) -> Option<Piece> {
        let is_whole = self.is_whole && range.covers(self.range);
        range.overlaps(self.range).then(|| Piece {
            range: self.range.intersect(range),
            is_whole,
            ..self.clone()
        })
    }
}

/// The rows of one file to be.
pub(super) struct FilePlan(Vec<Piece>);

impl FilePlan {
    pub fn batches(self) -> Result<Vec<RecordBatch>> {
        let rows = |piece: Piece| match piece.is_whole {
            true => Ok(piece.batch),
            false => rows_within(&piece.batch, &piece.times, &piece.range.into()),
        };
        self.0.into_iter().map(rows).collect()
    }
}

#[derive(Default)]
pub(super) struct Buffer {
    /// How many other buffers fill at the same time, and share the memory.
    pub siblings: usize,
    pieces: Vec<Piece>,
    held_bytes: usize,
    sizes: BTreeMap<Instant, usize>,
    pub touched: RangeSet,
}

impl Buffer {
    /// Takes a piece, and returns the files to write if the buffer is now full.
    pub fn add(&mut self, piece: Piece, hours: Hours) -> Vec<FilePlan> {
        self.held_bytes += piece.bytes;
        self.pieces.push(piece);
        for (start, bytes) in hours.sizes {
            *self.sizes.entry(start).or_default() += bytes;
        }
        self.touched = self.touched.union(&hours.touched);
        if self.touched.iter().count() > 2 * MAX_TOUCHED_RANGES {
            self.touched = self.touched.coarsen(MAX_TOUCHED_RANGES);
        }
        let capacity = BUFFER_BYTES / (1 + self.siblings);
        if self.held_bytes < capacity {
            return Vec::new();
        }
        // Input mostly runs forward in time, so the last cluster is likely to grow still.
        let clusters = self.clusters();
        let last = clusters[clusters.len() - 1].0;
        let growing: Vec<Piece> =
            self.pieces.iter().filter_map(|piece| piece.within(last)).collect();
        let growing_bytes: usize = growing.iter().map(|piece| piece.bytes).sum();
        if 3 * growing_bytes > 2 * capacity {
            return self.drain();
        }
        let plans = self.plan(&clusters[..clusters.len() - 1]);
        self.sizes = self.sizes.split_off(&last.start);
        (self.pieces, self.held_bytes) = (growing, growing_bytes);
        plans
    }

    pub fn drain(&mut self) -> Vec<FilePlan> {
        let plans = self.plan(&self.clusters());
        (self.pieces, self.held_bytes, self.sizes) = Default::default();
        plans
    }

    pub fn take_if_small(&mut self) -> Vec<FilePlan> {
        if self.held_bytes < MIN_FILE_BYTES { self.drain() } else { Vec::new() }
    }

    /// Consecutive ranges that cover all time, each with the bytes in it.
    fn clusters(&self) -> Vec<(Range, usize)> {
        let mut clusters = vec![(Range::ALL, 0)];
        for (&start, &bytes) in &self.sizes {
            let last = clusters.len() - 1;
            let (range, size) = &mut clusters[last];
            if *size >= MIN_FILE_BYTES || *size > 0 && bytes >= MIN_FILE_BYTES {
                range.end = start;
                clusters.push((Range::new(start, END), bytes));
            } else {
                *size += bytes;
            }
        }
        clusters
    }

    fn plan(&mut self, clusters: &[(Range, usize)]) -> Vec<FilePlan> {
        self.pieces.sort_by_key(|piece| piece.sequence);
        let mut plans = Vec::new();
        for &(range, bytes) in clusters.iter().filter(|(_, bytes)| *bytes > 0) {
            let pieces: Vec<Piece> =
                self.pieces.iter().filter_map(|piece| piece.within(range)).collect();
            let pieces_per_file = pieces.len().div_ceil(bytes.div_ceil(MAX_FILE_BYTES)).max(1);
            plans.extend(pieces.chunks(pieces_per_file).map(|pieces| FilePlan(pieces.to_vec())));
        }
        plans
    }
}
