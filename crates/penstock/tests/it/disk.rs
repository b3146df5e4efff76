//! A disk in memory that loses what was not synced when its power is cut.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use penstock_wal::{Appender, Disk};
use rand::prelude::*;

use crate::faults::Steps;

#[derive(Clone)]
pub struct SimulatedDisk(Arc<Mutex<Platter>>);

struct Platter {
    steps: Arc<Steps>,
    free_bytes: u64,
    files: BTreeMap<PathBuf, File>,
    /// Names that have come or gone since their folder was synced. Those that went keep their file.
    unsynced_names: BTreeMap<PathBuf, Option<File>>,
    folders: BTreeSet<PathBuf>,
}

#[derive(Clone, Default)]
struct File {
    content: Vec<u8>,
    synced: usize,
    /// After a failed sync, no later one writes these bytes.
    is_spoilt: bool,
}

impl SimulatedDisk {
    /// Everything down to `root` is there for good.
    pub fn new(root: &Path, steps: Arc<Steps>) -> Self {
        let folders = root.ancestors().map(PathBuf::from).collect();
        let (files, unsynced_names) = Default::default();
        SimulatedDisk(Arc::new(Mutex::new(Platter {
            steps,
            free_bytes: 1 << 40,
            files,
            unsynced_names,
            folders,
        })))
    }

    pub fn set_free_bytes(&self, bytes: u64) {
        self.0.lock().unwrap().free_bytes = bytes;
    }

    pub fn used_bytes(&self) -> usize {
        self.0.lock().unwrap().files.values().map(|file| file.content.len()).sum()
    }

    /// Of what was not synced, anything may be left: all, none, a part, or a part with a hole.
    pub fn cut_power(&self, random: &mut StdRng) {
        let platter = &mut *self.0.lock().unwrap();
        platter.steps = Steps::sound();
        for (name, removed) in std::mem::take(&mut platter.unsynced_names) {
            match removed {
                _ if random.random_bool(0.3) => {}
                Some(file) => drop(platter.files.insert(name, file)),
                None => {
                    platter.files.retain(|path, _| !path.starts_with(&name));
                    platter.folders.retain(|path| !path.starts_with(&name));
                }
            }
        }
        for File { content, synced, is_spoilt } in platter.files.values_mut() {
            let mut somewhere = |end: usize| random.random_range(*synced..=end);
            let (length, hole) = (somewhere(content.len()), somewhere(content.len()));
            match random.random_range(0..4) {
                0 => content.truncate(*synced),
                1 => content.truncate(length),
                2 => content[hole.min(length)..hole.max(length)].fill(0),
                _ => {}
            }
            (*synced, *is_spoilt) = (content.len(), false);
        }
    }

    fn step<T>(&self, act: impl FnOnce(&mut Platter, bool) -> io::Result<T>) -> io::Result<T> {
        let platter = &mut *self.0.lock().unwrap();
        let (lands, is_answered) = platter.steps.take();
        act(platter, lands).and_then(|done| {
            if is_answered { Ok(done) } else { Err(io::Error::other("injected failure")) }
        })
    }
}

impl Disk for SimulatedDisk {
    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        let platter = self.0.lock().unwrap();
        let inside =
            platter.files.keys().chain(&platter.folders).filter(|it| it.parent() == Some(folder));
        Ok(inside.map(|path| path.file_name().unwrap().to_string_lossy().into()).collect())
    }

    fn read(&self, path: &Path) -> io::Result<Bytes> {
        Ok(self
            .0
            .lock()
            .unwrap()
            .files
            .get(path)
            .ok_or(ErrorKind::NotFound)?
            .content
            .clone()
            .into())
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn Appender>> {
        self.step(|platter, lands| {
            for folder in path.ancestors().skip(1).filter(|_| lands) {
                if platter.folders.insert(folder.into()) {
                    platter.unsynced_names.insert(folder.into(), None);
                }
            }
            if lands && platter.files.insert(path.into(), File::default()).is_none() {
                platter.unsynced_names.insert(path.into(), None);
            }
            Ok(Box::new(Handle(self.clone(), path.into())) as _)
        })
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        self.step(|platter, lands| {
            if lands {
                let file = platter.files.remove(path).ok_or(ErrorKind::NotFound)?;
                platter.unsynced_names.insert(path.into(), Some(file));
            }
            Ok(())
        })
    }

    fn sync(&self, path: &Path) -> io::Result<()> {
        self.step(|platter, lands| {
            match platter.files.get_mut(path) {
                Some(file) if lands && !file.is_spoilt => file.synced = file.content.len(),
                Some(file) => file.is_spoilt = true,
                None => {
                    platter.unsynced_names.retain(|name, _| !lands || name.parent() != Some(path))
                }
            }
            Ok(())
        })
    }

    fn free_bytes(&self, _: &Path) -> io::Result<u64> {
        Ok(self.0.lock().unwrap().free_bytes)
    }
}

struct Handle(SimulatedDisk, PathBuf);

impl Appender for Handle {
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.step(|platter, lands| {
            let written = if lands { bytes.len() } else { bytes.len() / 2 };
            platter.files.get_mut(&self.1).unwrap().content.extend(&bytes[..written]);
            Ok(())
        })
    }

    fn sync(&mut self) -> io::Result<()> {
        self.0.sync(&self.1)
    }
}
