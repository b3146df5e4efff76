//! Finding files, and what the file system says of them.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, bail};
use glob::{MatchOptions, Pattern};
use penstock_store::{LoadedFile, Stamp};
use penstock_timeline::Instant;

/// Hidden files are often another program's unfinished copies.
const MATCHING: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: true,
};

/// A project's folder, which input files are named relative to.
pub struct Folder {
    pub root: PathBuf,
    /// No pattern matches the lake's own files.
    pub lake: PathBuf,
}

#[derive(Clone, Debug)]
pub struct Input {
    pub path: PathBuf,
    /// Relative to the project where that is possible, so that the project can move.
    pub name: String,
    pub stamp: Stamp,
    /// A copy of a stream: it will not be there to look at again.
    pub is_transient: bool,
}

impl Folder {
    /// The regular file at `path`, if there is one.
    pub(crate) fn find(&self, path: impl AsRef<Path>) -> Result<Option<Input>> {
        let path: PathBuf = self.root.join(path).components().collect();
        let metadata = match fs_err::metadata(&path) {
            Err(error)
                if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) =>
            {
                return Ok(None);
            }
            metadata => metadata?,
        };
        let nanos =
            |seconds: i64, nanos: i64| seconds.saturating_mul(1_000_000_000).saturating_add(nanos);
        let stamp = Stamp {
            size: metadata.len(),
            inode: metadata.ino(),
            modified_nanos: nanos(metadata.mtime(), metadata.mtime_nsec()),
            changed_nanos: nanos(metadata.ctime(), metadata.ctime_nsec()),
        };
        let name = path.strip_prefix(&self.root).unwrap_or(&path).to_string_lossy().into_owned();
        Ok(metadata.is_file().then_some(Input { path, name, stamp, is_transient: false }))
    }

    /// A file that a user named, relative to the working directory.
    pub fn named(&self, path: &Path) -> Result<Input> {
        let absolute = std::path::absolute(path)?;
        let is_plainly_inside =
            absolute.starts_with(&self.root) && absolute.iter().all(|part| part != "..");
        fs_err::metadata(path)?;
        match self.find(if is_plainly_inside { absolute } else { fs_err::canonicalize(path)? })? {
            Some(input) => Ok(input),
            None => bail!("{} is not a file", path.display()),
        }
    }

    /// The files that `patterns` match, in the order of their names.
    pub fn matching(&self, patterns: &[String]) -> Result<Vec<Input>> {
        let mut inputs = Vec::new();
        for pattern in patterns {
            for path in glob::glob_with(&self.absolute_pattern(pattern), MATCHING)? {
                inputs
                    .extend(self.find(path?)?.filter(|input| !input.path.starts_with(&self.lake)));
            }
        }
        inputs.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(inputs)
    }

    /// The matching files that have changed since a load last saw them, going by their stamps.
    pub fn unread(&self, patterns: &[String], loaded: &[LoadedFile]) -> Result<Vec<Input>> {
        let seen: HashSet<Stamp> = loaded.iter().map(|file| file.stamp).collect();
        let mut inputs = distinct(self.matching(patterns)?);
        inputs.retain(|input| input.stamp.size > 0 && !seen.contains(&input.stamp));
        Ok(inputs)
    }

    /// Tells whether a name is one that `patterns` would find, even if the file is gone.
    pub(crate) fn matcher(&self, patterns: &[String]) -> Result<impl Fn(&str) -> bool> {
        let patterns = patterns.iter().map(|pattern| Pattern::new(&self.absolute_pattern(pattern)));
        let patterns = patterns.collect::<Result<Vec<_>, _>>()?;
        Ok(move |name: &str| {
            patterns.iter().any(|it| it.matches_path_with(&self.root.join(name), MATCHING))
        })
    }

    fn absolute_pattern(&self, pattern: &str) -> String {
        let root = PathBuf::from(Pattern::escape(&self.root.to_string_lossy()));
        root.join(pattern).components().collect::<PathBuf>().to_string_lossy().into_owned()
    }
}

impl Input {
    pub fn written_at(&self) -> Instant {
        self.stamp.modified_nanos / 1000
    }

    /// Whether this is the very file that had `stamp`, unchanged, perhaps through another link.
    pub(crate) fn has_stamp(&self, stamp: &Stamp) -> bool {
        self.stamp == *stamp && stamp.inode != 0
    }
}

/// Leaves out second names of one file.
pub(crate) fn distinct(mut inputs: Vec<Input>) -> Vec<Input> {
    let (mut names, mut stamps) = (HashSet::new(), HashSet::new());
    inputs.retain(|it| {
        it.is_transient
            || names.insert(it.name.clone()) && (it.stamp.inode == 0 || stamps.insert(it.stamp))
    });
    inputs
}

/// Waits until a file time, given in nanoseconds, is at least `age` old.
pub(crate) fn wait_until_aged(nanos: i64, age: Duration) {
    let time = UNIX_EPOCH + Duration::from_nanos(nanos.max(0) as u64);
    let elapsed = SystemTime::now().duration_since(time).unwrap_or(age);
    std::thread::sleep(age.saturating_sub(elapsed));
}

/// File times advance in ticks. Reading a file in the tick of its last write could miss another
/// write in that tick, for good, as its stamp would not change.
pub(crate) fn wait_out_tick(stamp: &Stamp) {
    let whole_seconds = stamp.changed_nanos % 1_000_000_000 == 0;
    wait_until_aged(
        stamp.changed_nanos,
        Duration::from_millis(if whole_seconds { 2000 } else { 12 }),
    );
}
