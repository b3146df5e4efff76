//! A log is a folder of segments, each named by the sequence of its first record. A segment
//! overrides whatever the one before holds from that sequence on. So nothing is ever truncated:
//! after a crash or a failed write, the next record starts a new segment.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;

use crate::segment::{self, FORMAT, Framing};
use crate::{Appender, Disk, Error, Sequence};

/// Recovery reads at most about this much that has been flushed already.
const SEGMENT_BYTES: usize = 16 << 20;
/// Up to this size, copying a frame together costs less than writing its parts one by one.
const SMALL_FRAME_BYTES: usize = 64 << 10;

pub struct Record {
    pub sequence: Sequence,
    pub payload: Bytes,
}

/// What a log's folder held when it was read.
pub struct Segments {
    folder: PathBuf,
    /// Each one's first sequence, and its bytes if they were wanted.
    contents: Vec<(Sequence, Option<Bytes>)>,
}

fn path_of(folder: &Path, first: Sequence) -> PathBuf {
    folder.join(format!("{first:020}.log"))
}

fn framing_of(folder: &Path) -> Framing {
    Framing::new(folder.file_name().unwrap_or_default().as_encoded_bytes())
}

impl Segments {
    /// Safe beside a writer, if what has been flushed is looked up afterwards.
    pub fn read(disk: &dyn Disk, folder: &Path) -> Result<Self, Error> {
        Self::read_some(disk, folder, |_| true)
    }

    /// Reads only the segment with the record that follows `after`, as a log can be far larger
    /// than memory.
    pub fn read_next(disk: &dyn Disk, folder: &Path, after: Sequence) -> Result<Self, Error> {
        let mut is_found = false;
        Self::read_some(disk, folder, |end| {
            end > after + 1 && !std::mem::replace(&mut is_found, true)
        })
    }

    /// `is_wanted` is given the sequence that follows a segment.
    fn read_some(
        disk: &dyn Disk,
        folder: &Path,
        mut is_wanted: impl FnMut(Sequence) -> bool,
    ) -> Result<Self, Error> {
        let names = disk.list(folder)?;
        let mut firsts: Vec<Sequence> =
            names.iter().filter_map(|name| name.strip_suffix(".log")?.parse().ok()).collect();
        firsts.sort();
        let mut contents = Vec::new();
        for (at, &first) in firsts.iter().enumerate() {
            let end = firsts.get(at + 1).copied().unwrap_or(Sequence::MAX);
            match is_wanted(end).then(|| disk.read(&path_of(folder, first))).transpose() {
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                content => contents.push((first, content?)),
            }
        }
        Ok(Segments { folder: folder.into(), contents })
    }

    /// The first record that has not been trimmed.
    pub fn first(&self) -> Option<Sequence> {
        self.contents.first().map(|(first, _)| *first)
    }

    pub fn is_empty(&self) -> bool {
        self.contents.is_empty()
    }

    /// The records after `flushed`. A torn last one was never acknowledged, and is left out.
    pub fn records(&self, flushed: Sequence) -> Result<Vec<Record>, Error> {
        let (framing, mut records) = (framing_of(&self.folder), Vec::new());
        let mut wanted = flushed + 1;
        for (at, (first, content)) in self.contents.iter().enumerate() {
            let end = self.contents.get(at + 1).map_or(Sequence::MAX, |(next, _)| *next);
            if end <= wanted {
                continue;
            }
            let Some(content) = content else { break };
            let path = path_of(&self.folder, *first);
            if let Some(format) = segment::format(content).filter(|format| *format > FORMAT) {
                return Err(Error::Newer { path, format });
            }
            if *first > wanted {
                let why = format!("starts at record {first}, but {wanted} is in no segment");
                return Err(Error::Damaged { path, why });
            }
            let (payloads, rest) = framing.read(content, *first);
            let broken = first + payloads.len() as u64;
            let is_last = end == Sequence::MAX;
            if if is_last { framing.has_frame_after(&rest, broken) } else { broken < end } {
                let why = format!("has no intact record at byte {}", content.len() - rest.len());
                return Err(Error::Damaged { path, why });
            }
            let numbered = (*first..end).zip(payloads).filter(|(it, _)| *it >= wanted);
            records.extend(numbered.map(|(sequence, payload)| Record { sequence, payload }));
            wanted = wanted.max(broken.min(end));
        }
        Ok(records)
    }
}

pub struct Log {
    disk: Arc<dyn Disk>,
    root: PathBuf,
    folder: PathBuf,
    head: Mutex<Head>,
    /// The first sequence of each segment, in order.
    segments: Mutex<VecDeque<Sequence>>,
}

struct Head {
    last: Sequence,
    /// The segment that is being written, and its size.
    open: Option<(Box<dyn Appender>, usize)>,
    has_durable_folder: bool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Log {
    /// Goes on after the record `last`. The log's folder is below `root`, which exists.
    pub fn resume(
        disk: Arc<dyn Disk>,
        root: &Path,
        found: &Segments,
        last: Sequence,
    ) -> io::Result<Self> {
        let firsts: VecDeque<Sequence> = found.contents.iter().map(|(first, _)| *first).collect();
        let head = Mutex::new(Head { last, open: None, has_durable_folder: false });
        let (root, folder) = (root.into(), found.folder.clone());
        let log = Log { disk, root, folder, head, segments: Mutex::new(firsts.clone()) };
        // A killed process may have written a record without syncing it. From now on it counts.
        if let Some(&first) = firsts.back() {
            log.disk.sync(&path_of(&log.folder, first))?;
            log.sync_folders(&mut lock(&log.head))?;
        }
        Ok(log)
    }

    fn sync_folders(&self, head: &mut Head) -> io::Result<()> {
        let folders = self.folder.ancestors().take_while(|it| it.starts_with(&self.root));
        let needed = if head.has_durable_folder { 1 } else { usize::MAX };
        folders.take(needed).try_for_each(|folder| self.disk.sync(folder))?;
        head.has_durable_folder = true;
        Ok(())
    }

    /// Makes one record of `parts`, durably. After an error it is recovered only if no other
    /// record follows; its segment is given up, as a sync that has failed cannot be tried again.
    pub fn append(&self, parts: &[Vec<u8>]) -> io::Result<Sequence> {
        let mut head = lock(&self.head);
        let sequence = head.last + 1;
        let mut opening = framing_of(&self.folder).header(sequence, parts);
        let (mut file, size) = match head.open.take() {
            Some(open) => open,
            None => {
                opening.splice(..0, segment::start());
                (self.create_segment(sequence)?, 0)
            }
        };
        let length = opening.len() + parts.iter().map(Vec::len).sum::<usize>();
        let (joined, apart) =
            parts.split_at(if length < SMALL_FRAME_BYTES { parts.len() } else { 0 });
        joined.iter().for_each(|part| opening.extend_from_slice(part));
        [&opening].into_iter().chain(apart).try_for_each(|part| file.append(part))?;
        file.sync()?;
        if size == 0 {
            self.sync_folders(&mut head)?;
        }
        head.last = sequence;
        head.open = Some((file, size + length)).filter(|(_, size)| *size < SEGMENT_BYTES);
        Ok(sequence)
    }

    fn create_segment(&self, first: Sequence) -> io::Result<Box<dyn Appender>> {
        let file = self.disk.create(&path_of(&self.folder, first))?;
        let mut segments = lock(&self.segments);
        if segments.back() != Some(&first) {
            segments.push_back(first);
        }
        Ok(file)
    }

    /// Deletes the segments that have no record after `flushed`.
    pub fn trim(&self, flushed: Sequence) -> io::Result<()> {
        // Never waits for a write: then the last segment is still needed anyway.
        let mut idle = self.head.try_lock().ok().filter(|head| head.last <= flushed);
        idle.iter_mut().for_each(|head| head.open = None);
        loop {
            let mut segments = lock(&self.segments);
            let is_spent = idle.is_some() || segments.get(1).is_some_and(|it| *it <= flushed + 1);
            let Some(first) = segments.pop_front_if(|_| is_spent) else { return Ok(()) };
            drop(segments);
            self.disk.remove(&path_of(&self.folder, first))?;
        }
    }
}
