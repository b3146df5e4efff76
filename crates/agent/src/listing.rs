//! The files that the patterns name, and those that rotation has made of them.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::Metadata;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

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

/// By their names alone, as rotation can move a file to another folder.
pub(crate) fn may_be_rotation(path: &str, of: &str) -> bool {
    let name = |path: &str| path.rsplit('/').next().unwrap_or_default().to_owned();
    let is_near = Path::new(of).parent().is_some_and(|folder| Path::new(path).starts_with(folder));
    is_near && bases(&name(path)).any(|(base, _)| base == name(of))
}

/// `known` are the paths that content was first seen at, each with its input and its inode now.
pub(crate) fn list<'a>(
    inputs: &[Input],
    known: impl Iterator<Item = (&'a str, usize, u64)>,
) -> Listing {
    let (mut listing, mut seen) = (Listing::default(), HashSet::new());
    let mut originals: BTreeMap<String, usize> = BTreeMap::new();
    let mut inodes = BTreeMap::new();
    for (path, input, inode) in known {
        originals.insert(path.into(), input);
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
        let options =
            glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
        for path in glob::glob_with(pattern, options).into_iter().flatten() {
            match path {
                Ok(path) => {
                    let path = path.to_string_lossy().into_owned();
                    originals.entry(path.clone()).or_insert(input);
                    listing.add(path, input, true, &mut seen);
                }
                Err(error) => listing.errors.push(error.to_string()),
            }
        }
    }
    listing.folders.extend(
        originals
            .keys()
            .filter_map(|path| Some(Path::new(path).parent()?.into()))
            .collect::<BTreeSet<_>>(),
    );
    let named: HashSet<String> = listing.found.iter().map(|it| it.path.clone()).collect();
    for entry in listing.folders.clone().iter().flat_map(std::fs::read_dir).flatten().flatten() {
        let Some(path) =
            entry.path().into_os_string().into_string().ok().filter(|it| !named.contains(it))
        else {
            continue;
        };
        let input =
            bases(&path).find_map(|(base, _)| originals.get(&base)).or(inodes.get(&entry.ino()));
        input
            .copied()
            .into_iter()
            .for_each(|input| listing.add(path.clone(), input, false, &mut seen));
    }
    for found in &mut listing.found {
        let sure = bases(&found.path)
            .filter(|(base, is_doubtful)| !is_doubtful && originals.contains_key(base));
        found.base = sure.map(|(base, _)| base).min_by_key(String::len);
    }
    let targets = listing.found.iter().filter_map(|it| Some(it.target.as_ref()?.parent()?.into()));
    listing.folders.extend(targets.collect::<Vec<PathBuf>>());
    listing
}

impl Listing {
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
