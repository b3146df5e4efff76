//! The state folder: one file with the agent's name, and one for each table.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
/// No table has this name.
const NAME_FILE: &str = "agent-name";

#[derive(Clone)]
pub struct StateFolder {
    path: PathBuf,
    agent: String,
    _lock: Arc<fs_err::File>,
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    state: T,
}

impl StateFolder {
    /// Without a `name`, the agent keeps the one that its host had when the folder was made.
    pub fn open(path: &Path, name: Option<&str>) -> Result<Self> {
        fs_err::create_dir_all(path)?;
        let lock = fs_err::File::create(path.join("lock"))?;
        if lock.file().try_lock().is_err() {
            bail!("another agent is using {}; give each its own --state", path.display());
        }
        let mut folder = StateFolder {
            path: path.into(),
            agent: penstock_wire::host_name(),
            _lock: lock.into(),
        };
        match folder.read(NAME_FILE)? {
            Some(stored) => folder.agent = stored,
            None => folder.write(NAME_FILE, &folder.agent)?,
        }
        folder.agent = name.map_or(folder.agent, String::from);
        Ok(folder)
    }

    pub(crate) fn agent(&self) -> &str {
        &self.agent
    }

    pub(crate) fn read<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let path = self.path.join(format!("{name}.json"));
        let bytes = match fs_err::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            bytes => bytes?,
        };
        let damaged = || {
            format!(
                "{} is damaged; delete it, and what is sent again is still stored once",
                path.display()
            )
        };
        let Versioned::<&serde_json::value::RawValue> { format, state } =
            serde_json::from_slice(&bytes).with_context(damaged)?;
        ensure!(
            format <= FORMAT,
            "{} has format {format}, which is from a newer release",
            path.display()
        );
        serde_json::from_str(state.get()).with_context(damaged)
    }

    pub(crate) fn write(&self, name: &str, state: &impl Serialize) -> Result<()> {
        let content = serde_json::to_vec(&Versioned { format: FORMAT, state })?;
        Ok(penstock_wire::write_durably(&self.path.join(format!("{name}.json")), &content)?)
    }
}
