//! Small JSON files beside the tables. Each has a `format`, and is replaced in one step.

use object_store::path::Path;
use object_store::{ObjectStore, ObjectStoreExt};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Error, Result};

/// `None` if there is no such file.
pub async fn read_json<T: DeserializeOwned>(
    store: &dyn ObjectStore,
    path: &Path,
    newest: u32,
) -> Result<Option<T>> {
    #[derive(Deserialize)]
    struct Head {
        format: u32,
    }
    let bytes = match store.get(path).await {
        Err(object_store::Error::NotFound { .. }) => return Ok(None),
        found => found?.bytes().await?,
    };
    let unreadable = |why: serde_json::Error| Error::unreadable(path, why);
    match serde_json::from_slice(&bytes).map_err(unreadable)? {
        Head { format } if format > newest => {
            Err(Error::unreadable(path, format!("format {format} is of a later release")))
        }
        _ => serde_json::from_slice(&bytes).map_err(unreadable),
    }
}

pub async fn write_json(
    store: &dyn ObjectStore,
    path: &Path,
    value: &impl Serialize,
) -> Result<()> {
    store.put(path, serde_json::to_vec(value).map_err(std::io::Error::from)?.into()).await?;
    Ok(())
}
