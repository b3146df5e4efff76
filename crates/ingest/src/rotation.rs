//! The names that log rotation gives to a file.

use std::path::{Path, PathBuf};

const COMPRESSED: [&str; 3] = [".gz", ".zst", ".zstd"];

pub(crate) fn without_compression(name: &str) -> &str {
    COMPRESSED.iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(name)
}

/// The files beside `path` that may be it after rotation.
pub(crate) fn siblings(path: &Path) -> Vec<PathBuf> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let entries =
        path.parent().and_then(|folder| folder.read_dir().ok()).into_iter().flatten().flatten();
    let rotated = entries.filter(|entry| is_rotation(&name, &entry.file_name().to_string_lossy()));
    let mut paths: Vec<PathBuf> = rotated.map(|entry| entry.path()).collect();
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
            && mark.chars().all(|letter| letter.is_ascii_digit() || ".-_:TZ".contains(letter))
    };
    let (stem, extension) = name.split_at(name.rfind('.').unwrap_or(name.len()));
    let inside = plain.strip_prefix(stem).and_then(|rest| rest.strip_suffix(extension));
    plain == name && other != name
        || plain.strip_prefix(name).is_some_and(is_number)
        || inside.is_some_and(is_number)
}
