//! A lake in a local folder.

use std::fmt;
use std::fs::TryLockError;
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::path::{Path as FsPath, PathBuf};

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, PutMode, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};

/// `LocalFileSystem`, except that a finished write survives power loss. It offers only the writes
/// that a lake needs: of whole files.
#[derive(Debug)]
pub struct DurableFolder {
    root: PathBuf,
    files: LocalFileSystem,
}

impl DurableFolder {
    /// `root` must exist.
    pub fn new(root: &FsPath) -> crate::Result<Self> {
        Ok(Self { root: root.into(), files: LocalFileSystem::new_with_prefix(root)? })
    }

    fn unsupported(&self, operation: &str) -> Error {
        Error::NotImplemented { operation: operation.into(), implementer: self.to_string() }
    }
}

fn sync_folder(folder: &FsPath) -> io::Result<()> {
    fs_err::File::open(folder)?.sync_all()
}

/// Creates `folder` and its missing parents, each durably.
fn create_folder(folder: &FsPath) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.is_dir()) else { return Ok(()) };
    create_folder(parent)?;
    match fs_err::create_dir(folder) {
        Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(error),
        _ => sync_folder(parent),
    }
}

const DRAFT_ENDING: &str = ".tmp";

/// Whether `path` is a file that is being written, or was when a process died.
pub(crate) fn is_draft(path: &Path) -> bool {
    path.filename().is_some_and(|name| name.starts_with('.') && name.ends_with(DRAFT_ENDING))
}

fn write_file(path: &FsPath, payload: &PutPayload, overwrites: bool) -> io::Result<()> {
    let folder = path.parent().ok_or(ErrorKind::InvalidInput)?;
    create_folder(folder)?;
    let mut draft = tempfile::Builder::new()
        .prefix(".")
        .suffix(DRAFT_ENDING)
        .make_in(folder, |path| std::fs::File::create_new(path))?;
    payload.iter().try_for_each(|bytes| draft.write_all(bytes))?;
    draft.as_file().sync_all()?;
    if overwrites { draft.persist(path) } else { draft.persist_noclobber(path) }?;
    sync_folder(folder)
}

impl fmt::Display for DurableFolder {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.root.display().fmt(out)
    }
}

#[async_trait]
impl ObjectStore for DurableFolder {
    async fn put_opts(
        &self,
        location: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        let overwrites = match options.mode {
            PutMode::Update(_) => return Err(self.unsupported("conditional update")),
            mode => mode == PutMode::Overwrite,
        };
        let path = self.files.path_to_filesystem(location)?;
        match tokio::task::spawn_blocking(move || write_file(&path, &payload, overwrites)).await? {
            Ok(()) => Ok(PutResult { e_tag: None, version: None, extensions: Default::default() }),
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                Err(Error::AlreadyExists { path: location.to_string(), source: error.into() })
            }
            Err(error) => Err(Error::Generic { store: "lake", source: error.into() }),
        }
    }

    async fn put_multipart_opts(
        &self,
        _: &Path,
        _: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        Err(self.unsupported("multipart upload"))
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        Err(self.unsupported("copying"))
    }

    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        self.files.get_opts(location, options).await
    }

    async fn get_ranges(&self, location: &Path, ranges: &[Range<u64>]) -> Result<Vec<Bytes>> {
        self.files.get_ranges(location, ranges).await
    }

    fn delete_stream(
        &self,
        locations: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.files.delete_stream(locations)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.files.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.files.list_with_delimiter(prefix).await
    }
}

/// The right to write to a lake. The system releases it when the process ends, however it ends.
#[derive(Debug)]
pub struct WriterLock {
    file: std::fs::File,
}

impl Drop for WriterLock {
    /// Closing is not enough: a script that is being started shares the file for a moment.
    fn drop(&mut self) {
        let _ = self.file.unlock();
    }
}

impl WriterLock {
    /// Creates the lake's folder if it is missing.
    pub fn acquire(root: &FsPath) -> crate::Result<Self> {
        create_folder(root)?;
        let file = fs_err::File::create(root.join("_penstock.lock"))?.into_file();
        match file.try_lock() {
            Ok(()) => Ok(WriterLock { file }),
            Err(TryLockError::WouldBlock) => Err(crate::Error::Locked(root.display().to_string())),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }
}
