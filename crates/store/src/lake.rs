use std::sync::Arc;

use bytes::Bytes;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};
use penstock_timeline::{Clock, Zone};
use tokio::runtime::Handle;

use crate::Result;

/// Where tables are stored, with all that reading and writing them depends on.
#[derive(Clone)]
pub struct Lake {
    pub storage: Arc<dyn ObjectStore>,
    pub runtime: Handle,
    pub clock: Arc<dyn Clock>,
    /// Labels timestamps in memory, and decides where hours and days start. Nothing stored has it.
    pub zone: Zone,
}

impl Lake {
    pub(crate) async fn read(&self, path: &Path) -> Result<Bytes> {
        Ok(self.storage.get(path).await?.bytes().await?)
    }

    /// Writes a file durably, unless it exists. Nothing in a lake is ever overwritten.
    pub(crate) async fn create(&self, path: &Path, content: Vec<u8>) -> Result<()> {
        self.storage.put_opts(path, content.into(), PutMode::Create.into()).await?;
        Ok(())
    }
}

impl std::fmt::Debug for Lake {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(out, "Lake({})", self.storage)
    }
}
