//! The files that the patterns name, and those that rotation has made of them.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::Metadata;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use glob::{MatchOptions, Pattern};
use serde::{Deserialize, Serialize};

use crate::{Input, SECOND};

/// Tells a file from every other. An inode alone is soon used again.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct FileId {
    pub device: u64,
    pub inode: u64,
    /// 0 where the file system does not say.
    pub born: i64,
}

/// Any write changes it.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Stamp {
    pub file: FileId,
    pub size: u64,
    pub modified: i64,
}

impl Stamp {
    pub fn of(metadata: &Metadata) -> Self {
        let born = metadata.created().ok().and_then(|it| it.duration_since(UNIX_EPOCH).ok());
        Stamp {
            file: FileId {
                device: metadata.dev(),
                inode: metadata.ino(),
                born: born.map_or(0, |it| it.as_micros() as i64),
            },
            size: metadata.len(),
            modified: metadata
                .mtime()
                .saturating_mul(SECOND)
                .saturating_add(metadata.mtime_nsec() / 1000),
        }
    }
}

pub(crate) struct Found {
    pub path: String,
    pub stamp: Stamp,
    /// The position of its input.
    pub input: usize,
    pub is_named: bool,
    /// The file that it is a numbered or dated rotation of.
    pub base: Option<String>,
    /// The files that it may be a copy of, by its name and its age.
    pub originals: Vec<String>,
    /// Where a symbolic link leads.
    pub target: Option<PathBuf>,
}

#[derive(Default)]
pub(crate) struct Listing {
    pub found: Vec<Found>,
    pub folders: BTreeSet<PathBuf>,
    pub errors: Vec<String>,
}

fn without_packing(name: &str) -> &str {
    name.strip_suffix(".gz").or(name.strip_suffix(".zst")).unwrap_or(name)
}

pub(crate) fn is_packed_name(path: &str) -> bool {
    without_packing(path) != path
}

fn is_number_or_date(ending: &str) -> bool {
    matches!(ending.as_bytes(), [b'.' | b'-' | b'_', b'0'..=b'9', rest @ ..]
        if rest.iter().all(|it| it.is_ascii_digit() || b".-_:T".contains(it)))
}

/// What `path` would be a rotation of, and whether it keeps that file's extension at its end, as
/// `app-2.log` does. Such a name may as well be another program's.
fn bases(path: &str) -> impl Iterator<Item = (String, bool)> {
    let plain = without_packing(path);
    let name_at = plain.rfind('/').map_or(0, |at| at + 1);
    let extension_at = plain.rfind('.').filter(|at| *at > name_at);
    let cuts = move |end: usize| {
        let numbered = (name_at + 1..end)
            .rev()
            .filter(move |at| plain.get(*at..end).is_some_and(is_number_or_date));
        numbered.map(move |at| ([&plain[..at], &plain[end..]].concat(), end < plain.len()))
    };
    let unpacked = (plain != path).then(|| (plain.to_owned(), false));
    cuts(plain.len()).chain(unpacked).chain(extension_at.into_iter().flat_map(cuts))
}

fn name_of(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

/// Rotation can move a file to a folder below.
fn is_near(path: &str, other: &str) -> bool {
    Path::new(other).parent().is_some_and(|folder| Path::new(path).starts_with(folder))
}

impl Found {
    /// Or of the same file as `path` is.
    pub fn may_be_rotation_of(&self, path: &str) -> bool {
        let family = |name: &str| bases(name).map(|(base, _)| base).collect::<Vec<_>>();
        let (own, others) = (family(name_of(&self.path)), family(name_of(path)));
        self.base.as_deref() == Some(path)
            || is_near(&self.path, path)
                && own.iter().any(|it| it == name_of(path) || others.contains(it))
    }
}

const AS_IN_A_SHELL: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: true,
    require_literal_leading_dot: true,
};

/// The position of the first input that names `path`.
pub(crate) fn input_naming(inputs: &[Input], path: &str) -> Option<usize> {
    let names = |pattern: &String| {
        Pattern::new(pattern).is_ok_and(|it| it.matches_with(path, AS_IN_A_SHELL))
    };
    inputs.iter().position(|input| input.files.iter().any(names))
}

/// `known` are the paths that content was first seen at, each with its input and its inode now.
pub(crate) fn list<'a>(
    inputs: &[Input],
    known: impl Iterator<Item = (&'a str, usize, u64)>,
) -> Listing {
    let (mut listing, mut seen) = (Listing::default(), HashSet::new());
    // For each file that may get rotated: the path that it is followed by, and its input.
    let mut followed: HashMap<String, (String, usize)> = HashMap::new();
    let mut inodes = HashMap::new();
    for (path, input, inode) in known {
        followed.insert(path.into(), (path.into(), input));
        inodes.insert(inode, input);
    }
    for (input, pattern) in
        inputs.iter().enumerate().flat_map(|(at, it)| it.files.iter().map(move |it| (at, it)))
    {
        let fixed = Path::new(pattern)
            .ancestors()
            .skip(1)
            .find(|it| !it.to_string_lossy().contains(['*', '?', '[']));
        listing.folders.extend(fixed.map(Path::to_path_buf));
        // With this option, a search panics on a name that is not UTF-8.
        let (searching, exact) = (
            MatchOptions { require_literal_leading_dot: false, ..AS_IN_A_SHELL },
            Pattern::new(pattern),
        );
        for path in glob::glob_with(pattern, searching).into_iter().flatten() {
            match path.map(|it| it.to_string_lossy().into_owned()) {
                Ok(path)
                    if path.contains("/.")
                        && exact
                            .as_ref()
                            .is_ok_and(|it| !it.matches_with(&path, AS_IN_A_SHELL)) => {}
                Ok(path) => listing.add(path, input, true, &mut seen),
                Err(error) => listing.errors.push(error.to_string()),
            }
        }
    }
    for Found { path, target, input, .. } in &listing.found {
        let names = target.iter().map(|it| it.to_string_lossy().into()).chain([path.clone()]);
        followed.extend(names.map(|name| (name, (path.clone(), *input))));
    }
    let folders: HashSet<&Path> =
        followed.keys().filter_map(|path| Path::new(path).parent()).collect();
    listing.folders.extend(folders.into_iter().map(PathBuf::from));
    let named: HashSet<String> = listing.found.iter().map(|it| it.path.clone()).collect();
    for entry in listing.folders.clone().iter().flat_map(std::fs::read_dir).flatten().flatten() {
        let Some(path) =
            entry.path().into_os_string().into_string().ok().filter(|it| !named.contains(it))
        else {
            continue;
        };
        let input = bases(&path)
            .find_map(|(base, _)| Some(&followed.get(&base)?.1))
            .or(inodes.get(&entry.ino()));
        if let Some(input) = input {
            listing.add(path, *input, false, &mut seen);
        }
    }
    listing.relate(&followed);
    listing
}

impl Listing {
    fn relate(&mut self, followed: &HashMap<String, (String, usize)>) {
        let mut by_name: HashMap<String, Vec<(String, i64)>> = HashMap::new();
        for Found { path, target, stamp, .. } in &self.found {
            for path in target.iter().filter_map(|it| it.to_str()).chain([&**path]) {
                by_name
                    .entry(name_of(path).into())
                    .or_default()
                    .push((path.into(), stamp.file.born));
            }
        }
        for found in &mut self.found {
            let sure = bases(&found.path).filter(|(_, is_doubtful)| !is_doubtful);
            found.base = sure
                .filter_map(|(base, _)| followed.get(&base))
                .map(|(path, _)| path.clone())
                .min_by_key(String::len);
            let name = name_of(&found.path);
            let names = bases(name)
                .filter(|(base, _)| !is_packed_name(name) || base == without_packing(name));
            let namesakes = names.filter_map(|(name, _)| by_name.get(&name)).flatten();
            let older = namesakes.filter(|(path, born)| {
                *born <= found.stamp.file.born && is_near(&found.path, path)
            });
            found.originals = older.map(|(path, _)| path.clone()).collect();
        }
    }

    fn add(&mut self, path: String, input: usize, is_named: bool, seen: &mut HashSet<FileId>) {
        let examined = fs_err::symlink_metadata(&path).and_then(|own| match own.is_symlink() {
            true => Ok((fs_err::metadata(&path)?, Some(fs_err::canonicalize(&path)?))),
            false => Ok((own, None)),
        });
        match examined {
            Ok((metadata, target))
                if metadata.is_file() && seen.insert(Stamp::of(&metadata).file) =>
            {
                self.found.push(Found {
                    path,
                    stamp: Stamp::of(&metadata),
                    input,
                    is_named,
                    base: None,
                    originals: Vec::new(),
                    target,
                });
            }
            Err(error) if error.kind() != std::io::ErrorKind::NotFound && is_named => {
                self.errors.push(error.to_string())
            }
            _ => {}
        }
    }
}
