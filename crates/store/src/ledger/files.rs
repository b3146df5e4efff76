//! A table's `_penstock` folder: ledgers, and the attachments that they name. An attachment holds
//! what is too large to write with every commit.

use bytes::Bytes;
use object_store::path::Path;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::{Error, Ledger, Result, Snapshot};

/// Raised whenever an older release would misread a ledger, or drop part of it when committing.
const FORMAT: u32 = 5;
/// An id is a version and this many random bits, so that no two attempts share a name.
const NONCE_BITS: u32 = 24;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    format: u32,
    ledger: T,
}

/// Format 1 has the loaded files in the ledger itself.
#[derive(Deserialize)]
struct InlineFiles {
    files: Vec<super::LoadedFile>,
}

pub(crate) fn version_of(id: u64) -> u64 {
    id >> NONCE_BITS
}

pub(crate) fn name_of(id: u64, ending: &str) -> String {
    format!("{id:020}.{ending}")
}

fn to_bytes(ledger: impl Serialize) -> Vec<u8> {
    serde_json::to_vec(&Versioned { format: FORMAT, ledger }).expect("plain data")
}

fn parse<T: DeserializeOwned>(path: &Path, bytes: &[u8]) -> Result<(u32, T)> {
    let unreadable = |why: serde_json::Error| Error::unreadable(path, why);
    let Versioned::<&serde_json::value::RawValue> { format, ledger } =
        serde_json::from_slice(bytes).map_err(unreadable)?;
    if format > FORMAT {
        let why = format!("its format {format} is from a newer release of Penstock");
        return Err(Error::unreadable(path, why));
    }
    Ok((format, serde_json::from_str(ledger.get()).map_err(unreadable)?))
}

impl Snapshot {
    pub(crate) fn ledger_folder(&self) -> Path {
        self.folder.clone().join("_penstock")
    }

    fn next_id(&self) -> u64 {
        let nonce = Uuid::new_v4().as_u64_pair().1 & ((1 << NONCE_BITS) - 1);
        self.next_version() << NONCE_BITS | nonce
    }

    /// Writes a file for the next commit's ledger to name, and returns its name.
    pub fn attach(&self, ending: &str, content: Vec<u8>) -> Result<String> {
        let name = name_of(self.next_id(), ending);
        let path = self.ledger_folder().join(name.as_str());
        self.lake.runtime.block_on(self.lake.create(&path, content))?;
        Ok(name)
    }

    pub fn attachment(&self, name: &str) -> Result<Bytes> {
        self.lake.runtime.block_on(self.lake.read(&self.ledger_folder().join(name)))
    }

    /// The same for a value, which gets the ledger's format number.
    pub fn attach_value(&self, ending: &str, value: &impl Serialize) -> Result<String> {
        self.attach(ending, to_bytes(value))
    }

    pub fn attached_value<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        self.lake.runtime.block_on(self.read_value(name))
    }

    pub(crate) async fn read_value<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        let path = self.ledger_folder().join(name);
        Ok(parse(&path, &self.lake.read(&path).await?)?.1)
    }

    /// Writes the next commit's ledger, and returns its id.
    pub(crate) fn write_ledger(&self, ledger: &mut Ledger) -> Result<u64> {
        if ledger.files.is_empty() {
            ledger.file_list = None;
        } else if ledger.file_list.is_none() || !ledger.has_files_of(&self.ledger) {
            ledger.file_list = Some(self.attach_value("files", &&*ledger.files)?);
        }
        let id = self.next_id();
        let path = self.ledger_folder().join(name_of(id, "json"));
        self.lake.runtime.block_on(self.lake.create(&path, to_bytes(&ledger)))?;
        Ok(id)
    }

    pub(crate) async fn read_ledger(&self, id: u64) -> Result<Ledger> {
        let path = self.ledger_folder().join(name_of(id, "json"));
        let bytes = self.lake.read(&path).await?;
        let (format, mut ledger) = parse::<Ledger>(&path, &bytes)?;
        if format == 1 {
            ledger.files = parse::<InlineFiles>(&path, &bytes)?.1.files.into();
        } else if let Some(name) = &ledger.file_list {
            ledger.files = self.read_value::<Vec<_>>(name).await?.into();
        }
        Ok(ledger)
    }
}
