//! A project's definitions and settings, parsed and checked, with their places in the source.
//!
//! Queries and expressions stay syntax here: the query crate gives them types.

mod audit;
mod cases;
mod connection;
mod definitions;
mod diagnostic;
mod dialect;
mod input;
mod listed;
mod measure;
mod name;
mod options;
mod order;
mod parse;
mod role;
mod script;
mod sections;
mod settings;
mod sink;
mod table;
mod types;
mod view;

use std::path::{Path, PathBuf};
use std::sync::Arc;

pub use audit::{Audit, AuditRule};
pub use cases::{Case, CaseRows};
pub use connection::{Connection, KafkaConnection, PenstockConnection, PostgresConnection, Sasl};
pub use definitions::Definitions;
pub use diagnostic::{Diagnostic, Site, SourceFile, closest};
pub use dialect::SqlDialect;
pub use input::{EpochUnit, Format, InputOptions, LogFormat, LogPart, MaxRejected, OnChange};
pub use listed::{Listed, ListedColumn};
pub use measure::Measure;
pub use name::{Name, normalize, quote};
pub use options::Retention;
use order::has_subquery;
pub use order::relations_read;
pub use role::{Class, ClassLimits, Pattern, Role, RowFilter};
pub use script::{Dependency, Script};
pub use settings::{Listeners, Settings, byte_size};
pub use sink::{FileFormat, FileSink, PostgresSink, Sink, WebhookSink};
pub use table::{Column, HISTORY_MARK, Metadata, Replica, Table, Topic, hidden};
pub use types::{ColumnType, Member};
pub use view::View;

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
    /// The name of each file that was read, with its text or stamp, to tell when one has changed.
    pub sources: Vec<(String, String)>,
}

impl Project {
    /// Reads the project in `root`, with the settings of `environment` if one is named.
    pub fn read(root: &Path, environment: Option<&str>) -> Result<Self, Diagnostic> {
        Self::read_with(root, environment, false)
    }

    /// The same where no secret is set, as in a pull request. Its `lake` must not be used.
    pub fn read_offline(root: &Path, environment: Option<&str>) -> Result<Self, Diagnostic> {
        Self::read_with(root, environment, true)
    }

    fn read_with(
        root: &Path,
        environment: Option<&str>,
        is_offline: bool,
    ) -> Result<Self, Diagnostic> {
        let root = fs_err::canonicalize(root).map_err(Diagnostic::new)?;
        if !root.join(SETTINGS_FILE).exists() {
            return Err(Diagnostic::new(format!("no {SETTINGS_FILE} in {}", root.display()))
                .help("start a project with `penstock init`, or name its folder with -C"));
        }
        let settings_file = read_file(&root, &root.join(SETTINGS_FILE))?;
        let settings = Settings::parse(&settings_file, environment, is_offline)?;
        let files = sql_files(&root, &root.join(&settings.lake))?;
        let (definitions, mut sources) =
            (Definitions::parse(&files, &root)?, texts(&settings_file, &files));
        sources.extend(definitions.dependencies().map(|it| (it.name.clone(), it.stamp.clone())));
        for table in &definitions.tables {
            settings.check_source(table)?;
        }
        settings.check_sinks(&definitions)?;
        Ok(Project { root, settings, definitions, sources })
    }

    /// What `sources` would be now.
    pub fn sources_now(&self) -> Result<Vec<(String, String)>, Diagnostic> {
        let (root, lake) = (&self.root, self.root.join(&self.settings.lake));
        let mut sources =
            texts(&*read_file(root, &root.join(SETTINGS_FILE))?, &sql_files(root, &lake)?);
        let stamped = |it: &Dependency| (it.name.clone(), script::stamp(&root.join(&it.name)));
        sources.extend(self.definitions.dependencies().map(stamped));
        Ok(sources)
    }
}

fn texts(settings: &SourceFile, definitions: &[Arc<SourceFile>]) -> Vec<(String, String)> {
    let files = [settings].into_iter().chain(definitions.iter().map(|file| &**file));
    files.map(|file| (file.name.clone(), file.text.clone())).collect()
}

fn sql_files(root: &Path, lake: &Path) -> Result<Vec<Arc<SourceFile>>, Diagnostic> {
    let may_hold_definitions = |entry: &walkdir::DirEntry| {
        let is_skipped = SKIPPED_FOLDERS.iter().any(|name| entry.file_name() == *name);
        !(entry.depth() == 1 && is_skipped || entry.path() == lake)
    };
    files_in(root, "sql", may_hold_definitions)?.iter().map(|path| read_file(root, path)).collect()
}

/// At any depth, in the order of their names, and none that is hidden.
fn files_in(
    folder: &Path,
    ending: &str,
    is_wanted: impl Fn(&walkdir::DirEntry) -> bool,
) -> Result<Vec<PathBuf>, Diagnostic> {
    let is_shown =
        |entry: &walkdir::DirEntry| !entry.file_name().to_string_lossy().starts_with('.');
    let walk = walkdir::WalkDir::new(folder).min_depth(1).follow_links(true).sort_by_file_name();
    let mut files = Vec::new();
    for entry in walk.into_iter().filter_entry(|entry| is_shown(entry) && is_wanted(entry)) {
        let entry = entry.map_err(Diagnostic::new)?;
        let has_ending = entry.path().extension().is_some_and(|it| it.eq_ignore_ascii_case(ending));
        if has_ending && entry.file_type().is_file() {
            files.push(entry.into_path());
        }
    }
    Ok(files)
}

fn read_file(root: &Path, path: &Path) -> Result<Arc<SourceFile>, Diagnostic> {
    let text = fs_err::read_to_string(path).map_err(Diagnostic::new)?;
    let name = path.strip_prefix(root).unwrap_or(path).display().to_string();
    Ok(SourceFile::new(name, text.trim_start_matches('\u{feff}')))
}
