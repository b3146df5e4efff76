//! A project's definitions and settings, parsed and checked, with their places in the source.
//!
//! Queries and expressions stay syntax here: the query crate gives them types.

mod definitions;
mod diagnostic;
mod dialect;
mod input;
mod name;
mod options;
mod order;
mod parse;
mod settings;
mod table;
mod types;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use definitions::{Definitions, View};
pub use diagnostic::{Diagnostic, Site, SourceFile, closest};
pub use dialect::SqlDialect;
pub use input::{EpochUnit, Format, InputOptions, LogFormat, LogPart, MaxRejected, OnChange};
pub use name::{Name, normalize, quote};
pub use options::Retention;
pub use order::relations_read;
pub use settings::{HttpSettings, Settings};
pub use table::{Column, Table, hidden};
pub use types::{ColumnType, Member};

pub const SETTINGS_FILE: &str = "penstock.toml";

/// Top-level folders that never hold definitions.
const SKIPPED_FOLDERS: [&str; 3] = ["data", "lake", "tests"];

/// Local state, in a project's folder.
pub const STATE_FOLDER: &str = ".penstock";

#[derive(Clone)]
pub struct Project {
    pub root: PathBuf,
    pub settings: Settings,
    pub definitions: Definitions,
    /// The name and text of each file that was read, to tell when one has changed.
    pub sources: Vec<(String, String)>,
}

impl Project {
    /// Reads the project in `root`, with the settings of `environment` if one is named.
    pub fn read(root: &Path, environment: Option<&str>) -> Result<Self, Diagnostic> {
        let root = fs_err::canonicalize(root).map_err(Diagnostic::new)?;
        if !root.join(SETTINGS_FILE).exists() {
            return Err(Diagnostic::new(format!("no {SETTINGS_FILE} in {}", root.display()))
                .help("start a project with `penstock init`, or name its folder with -C"));
        }
        let settings_file = read_file(&root, &root.join(SETTINGS_FILE))?;
        let settings = Settings::parse(&settings_file, environment)?;
        let files = sql_files(&root, &root.join(&settings.lake))?;
        let (definitions, sources) = (Definitions::parse(&files)?, texts(&settings_file, &files));
        Ok(Project { root, settings, definitions, sources })
    }

    /// What `sources` would be now.
    pub fn sources(root: &Path, lake: &Path) -> Result<Vec<(String, String)>, Diagnostic> {
        Ok(texts(&*read_file(root, &root.join(SETTINGS_FILE))?, &sql_files(root, lake)?))
    }
}

fn texts(settings: &SourceFile, definitions: &[Arc<SourceFile>]) -> Vec<(String, String)> {
    let files = [settings].into_iter().chain(definitions.iter().map(|file| &**file));
    files.map(|file| (file.name.clone(), file.text.clone())).collect()
}

fn sql_files(root: &Path, lake: &Path) -> Result<Vec<Arc<SourceFile>>, Diagnostic> {
    let may_hold_definitions = |entry: &walkdir::DirEntry| {
        let name = entry.file_name().to_string_lossy();
        let skipped = entry.depth() == 1 && SKIPPED_FOLDERS.contains(&name.as_ref());
        !(name.starts_with('.') || skipped || entry.path() == lake)
    };
    let walk = walkdir::WalkDir::new(root).min_depth(1).follow_links(true).sort_by_file_name();
    let mut files = Vec::new();
    for entry in walk.into_iter().filter_entry(may_hold_definitions) {
        let entry = entry.map_err(Diagnostic::new)?;
        let is_sql = entry.path().extension().is_some_and(|end| end.eq_ignore_ascii_case("sql"));
        if is_sql && entry.file_type().is_file() {
            files.push(read_file(root, entry.path())?);
        }
    }
    Ok(files)
}

fn read_file(root: &Path, path: &Path) -> Result<Arc<SourceFile>, Diagnostic> {
    let text = fs_err::read_to_string(path).map_err(Diagnostic::new)?;
    let name = path.strip_prefix(root).unwrap_or(path).display().to_string();
    Ok(SourceFile::new(name, text.trim_start_matches('\u{feff}')))
}
