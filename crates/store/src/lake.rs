use std::sync::{Arc, Mutex, Weak};

use bytes::Bytes;
use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt, PutMode};
use penstock_timeline::{Clock, Zone};
use tokio::runtime::Handle;

use crate::threads::lock;
use crate::{DataFile, Result, Snapshot};

/// Where tables are stored, with all that reading and writing them depends on.
#[derive(Clone)]
pub struct Lake {
    pub storage: Arc<dyn ObjectStore>,
    pub runtime: Handle,
    pub clock: Arc<dyn Clock>,
    /// Labels timestamps in memory, and decides where hours and days start. Nothing stored has it.
    pub zone: Zone,
    pub held: Held,
}

/// The snapshots that this process has in use, whose files vacuum must spare.
#[derive(Clone, Default)]
pub struct Held(Arc<Mutex<Vec<Weak<Snapshot>>>>);

impl Lake {
    pub(crate) fn hold(&self, snapshot: Snapshot) -> Arc<Snapshot> {
        let (snapshot, mut held) = (Arc::new(snapshot), lock(&self.held.0));
        held.retain(|earlier| earlier.strong_count() > 0);
        held.push(Arc::downgrade(&snapshot));
        snapshot
    }

    pub(crate) fn held(&self) -> Vec<Arc<Snapshot>> {
        lock(&self.held.0).iter().filter_map(Weak::upgrade).collect()
    }

    /// The files directly in `folder`.
    pub(crate) async fn list(&self, folder: &Path) -> Result<Vec<Path>> {
        let listing = self.storage.list_with_delimiter(Some(folder)).await?;
        Ok(listing.objects.into_iter().map(|object| object.location).collect())
    }

    /// Deletes files that no commit was offered. Vacuum gets any that stay, so failure is ignored.
    pub(crate) fn discard<'a>(&self, table: &Path, files: impl IntoIterator<Item = &'a DataFile>) {
        for file in files {
            let _ = self.delete(vec![table.clone().join(file.name.as_str())]);
        }
    }

    pub(crate) async fn read(&self, path: &Path) -> Result<Bytes> {
        Ok(self.storage.get(path).await?.bytes().await?)
    }

    /// Writes a file durably, unless it exists.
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
