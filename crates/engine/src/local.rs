//! `.penstock/`: what a project keeps on this machine, apart for each lake.

use std::io;
use std::path::{Component, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use penstock_ingest::LogHome;
use penstock_project::{Project, STATE_FOLDER};
use penstock_wal::Disk;
use twox_hash::XxHash3_128;

const LOG_PREFIX: &str = "log-";

#[derive(Clone)]
pub(crate) struct LocalState {
    root: PathBuf,
    /// Named after the lake's path. A copy of a lake has the same table ids, but not its logs.
    pub folder: PathBuf,
    pub disk: Arc<dyn Disk>,
}

impl LocalState {
    pub fn of(project: &Project, disk: Arc<dyn Disk>) -> Self {
        let lake = &project.settings.lake;
        let lake = lake.strip_prefix(&project.root).unwrap_or(lake);
        let lake: PathBuf = lake.components().filter(|part| *part != Component::CurDir).collect();
        let hash = XxHash3_128::oneshot(lake.as_os_str().as_encoded_bytes()) as u64;
        let folder = project.root.join(STATE_FOLDER).join(format!("lake-{hash:016x}"));
        LocalState { root: project.root.clone(), folder, disk }
    }

    pub fn create(&self) -> io::Result<()> {
        if !self.folder.exists() {
            fs_err::create_dir_all(&self.folder)?;
            fs_err::write(self.root.join(STATE_FOLDER).join(".gitignore"), "*\n")?;
        }
        Ok(())
    }

    pub fn has_log(&self, table_id: &str) -> bool {
        self.logs().is_ok_and(|logs| {
            self.disk.list(&logs.folder.join(table_id)).is_ok_and(|it| !it.is_empty())
        })
    }

    /// Whether the log of another lake's path holds records for the table with this id.
    pub fn has_log_elsewhere(&self, table_id: &str) -> bool {
        let inside = |folder: PathBuf| {
            self.disk
                .list(&folder)
                .unwrap_or_default()
                .into_iter()
                .map(move |name| folder.join(name))
        };
        let others = inside(self.root.join(STATE_FOLDER)).filter(|folder| *folder != self.folder);
        others.flat_map(inside).any(|logs| inside(logs.join(table_id)).next().is_some())
    }

    /// The id is in the folder's name, so if the folder is lost, the next logs have another.
    pub fn logs(&self) -> Result<LogHome> {
        let names = self.disk.list(&self.folder)?;
        let found = names.iter().filter_map(|name| name.strip_prefix(LOG_PREFIX)).min();
        let id = found.map_or_else(|| uuid::Uuid::new_v4().to_string(), String::from);
        let folder = self.folder.join(format!("{LOG_PREFIX}{id}"));
        Ok(LogHome { disk: self.disk.clone(), id, folder, root: self.root.clone() })
    }
}
