use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use penstock_wal::Disk;

use super::Refusal;

/// The memory and disk that unflushed events may take, over all tables.
pub struct Budget {
    pub memory_bytes: usize,
    used: AtomicUsize,
    disk: Arc<dyn Disk>,
    reserve_bytes: usize,
    /// A folder on the log's disk, and one on the lake's.
    folders: [PathBuf; 2],
}

/// A share of the memory, given back when it is dropped.
pub(super) struct Lease {
    budget: Arc<Budget>,
    bytes: usize,
}

impl Budget {
    pub fn new(
        memory_bytes: usize,
        disk: Arc<dyn Disk>,
        reserve_bytes: usize,
        folders: [PathBuf; 2],
    ) -> Self {
        Budget { memory_bytes, used: AtomicUsize::new(0), disk, reserve_bytes, folders }
    }

    pub fn used(&self) -> usize {
        self.used.load(Ordering::Relaxed)
    }

    pub(super) fn lease(self: &Arc<Self>) -> Lease {
        Lease { budget: self.clone(), bytes: 0 }
    }

    /// Ingest stops while there is still room to flush, as only a flush frees the log.
    pub(super) fn check_disk(&self) -> Result<(), Refusal> {
        let needed = self.reserve_bytes.saturating_add(self.used()) as u64;
        for folder in &self.folders {
            let free = self.disk.free_bytes(folder).map_err(Refusal::of_disk)?;
            if free < needed {
                let (free, needed) = (free >> 20, needed >> 20);
                return Err(Refusal::DiskFull(format!(
                    "{free} MiB are free, and `disk_reserve` and the next flush need {needed} MiB"
                )));
            }
        }
        Ok(())
    }
}

impl Lease {
    pub(super) fn set(&mut self, bytes: usize) {
        self.budget.used.fetch_add(bytes.wrapping_sub(self.bytes), Ordering::Relaxed);
        self.bytes = bytes;
    }

    pub(super) fn grow(&mut self, more: usize) -> Result<(), Refusal> {
        self.set(self.bytes + more);
        let limit = self.budget.memory_bytes;
        if self.bytes > limit {
            Err(Refusal::TooLarge(format!(
                "as rows it takes more than all of `ingest_memory`, {} MiB",
                limit >> 20
            )))
        } else if self.budget.used() > limit {
            Err(Refusal::MemoryFull)
        } else {
            Ok(())
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.set(0);
    }
}
