//! The names that log rotation gives to a file.

use std::fs::DirEntry;
use std::os::unix::fs::DirEntryExt;
use std::path::{Path, PathBuf};

const COMPRESSED: [&str; 3] = [".gz", ".zst", ".zstd"];

fn without_compression(name: &str) -> &str {
    COMPRESSED.iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(name)
}

fn is_mark(letter: char) -> bool {
    letter.is_ascii_digit() || ".-_:TZ".contains(letter)
}

/// The names that `name` may be a rotated or compressed copy of: `a.log.1` and `a.log` for `a.log.1.gz`.
pub(crate) fn originals(name: &str) -> impl Iterator<Item = &str> {
    let plain = without_compression(name);
    let unnumbered = plain.trim_end_matches(is_mark);
    [plain, unnumbered].into_iter().filter(move |original| is_rotation(original, name))
}

/// The files beside `path`, or beside what it links to, that may be it after rotation.
pub(crate) fn siblings(path: &Path, inode: Option<u64>) -> Vec<PathBuf> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let target = path.canonicalize().ok().filter(|_| path.is_symlink());
    let folders = [Some(path), target.as_deref()]
        .into_iter()
        .filter_map(|path| path?.parent()?.read_dir().ok());
    let may_be_it = |entry: &DirEntry| {
        Some(entry.ino()) == inode || is_rotation(&name, &entry.file_name().to_string_lossy())
    };
    let mut paths: Vec<PathBuf> =
        folders.flatten().flatten().filter(may_be_it).map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// `app.log` rotates to `app.log.1`, `app.log-20240301.gz` or `app.2024-03-01.log`. A copy such as
/// `app.log.bak` is no rotation: it goes with a file that was corrected.
fn is_rotation(name: &str, other: &str) -> bool {
    let plain = without_compression(other);
    let is_number = |mark: &str| {
        mark.starts_with(['.', '-', '_'])
            && mark.contains(|letter: char| letter.is_ascii_digit())
            && mark.chars().all(is_mark)
    };
    let (stem, extension) = name.split_at(name.rfind('.').unwrap_or(name.len()));
    let inside = plain.strip_prefix(stem).and_then(|rest| rest.strip_suffix(extension));
    plain == name && other != name
        || plain.strip_prefix(name).is_some_and(is_number)
        || inside.is_some_and(is_number)
}
