//! Wakes a shipper when its files change.

use std::collections::{BTreeSet, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use notify::event::{EventKind, EventKindMask, ModifyKind};
use notify::{Config, Event, RecommendedWatcher, RecursiveMode, Watcher};

/// Meanwhile the kernel makes one event of a busy file's many writes.
const NAP: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(crate) struct News {
    pub written: HashSet<PathBuf>,
    /// Files have come, gone or been renamed.
    pub must_scan: bool,
    pub must_stop: bool,
}

#[derive(Clone, Default)]
pub struct Waker(Arc<(Mutex<News>, Condvar)>);

impl Waker {
    pub fn stop(&self) {
        self.tell(|news| news.must_stop = true);
    }

    fn tell(&self, change: impl FnOnce(&mut News)) {
        change(&mut self.0.0.lock().unwrap_or_else(PoisonError::into_inner));
        self.0.1.notify_one();
    }

    pub(crate) fn wait(&self, longest: Duration) -> News {
        let news = self.0.0.lock().unwrap_or_else(PoisonError::into_inner);
        let is_quiet = |it: &mut News| it.written.is_empty() && !it.must_scan && !it.must_stop;
        let waited = self.0.1.wait_timeout_while(news, longest, is_quiet);
        std::mem::take(&mut waited.unwrap_or_else(PoisonError::into_inner).0)
    }
}

pub(crate) struct Watch {
    watcher: RecommendedWatcher,
    folders: BTreeSet<PathBuf>,
}

impl Watch {
    pub fn new(waker: Waker) -> notify::Result<Self> {
        let mut previous = Vec::new();
        let handle = move |event: notify::Result<Event>| match event {
            Ok(Event { kind: EventKind::Modify(ModifyKind::Data(_)), paths, .. }) => {
                waker.tell(|news| news.written.extend(paths.iter().cloned()));
                if std::mem::replace(&mut previous, paths) == previous {
                    std::thread::sleep(NAP);
                }
            }
            _ => waker.tell(|news| news.must_scan = true),
        };
        let kinds = EventKindMask::CREATE
            | EventKindMask::REMOVE
            | EventKindMask::MODIFY_DATA
            | EventKindMask::MODIFY_NAME;
        let watcher = RecommendedWatcher::new(handle, Config::default().with_event_kinds(kinds))?;
        Ok(Watch { watcher, folders: BTreeSet::new() })
    }

    /// Says whether one is new, and so may have changed unseen. One that cannot be watched is left
    /// to the scans.
    pub fn follow(&mut self, folders: &BTreeSet<PathBuf>) -> bool {
        for spent in self.folders.extract_if(.., |it| !folders.contains(it) || !it.exists()) {
            let _ = self.watcher.unwatch(&spent);
        }
        let before = self.folders.len();
        for folder in folders {
            if !self.folders.contains(folder)
                && self.watcher.watch(folder, RecursiveMode::NonRecursive).is_ok()
            {
                self.folders.insert(folder.clone());
            }
        }
        self.folders.len() > before
    }
}
