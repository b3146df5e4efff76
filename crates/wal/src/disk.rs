use std::io::{self, ErrorKind, Write};
use std::path::Path;

use bytes::Bytes;

/// The file system under a log, passed in so that tests can cut the power. Content survives that
/// only once its file is synced, and a name only once its folder is.
pub trait Disk: Send + Sync {
    /// The names in a folder, or none if it does not exist.
    fn list(&self, folder: &Path) -> io::Result<Vec<String>>;
    fn read(&self, path: &Path) -> io::Result<Bytes>;
    /// Makes an empty file, in place of any that is there, and the folders above it.
    fn create(&self, path: &Path) -> io::Result<Box<dyn Appender>>;
    fn remove(&self, path: &Path) -> io::Result<()>;
    /// Of a file or a folder.
    fn sync(&self, path: &Path) -> io::Result<()>;
    /// On the file system that holds `path`.
    fn free_bytes(&self, path: &Path) -> io::Result<u64>;
}

pub trait Appender: Send {
    fn append(&mut self, bytes: &[u8]) -> io::Result<()>;
    fn sync(&mut self) -> io::Result<()>;
}

pub struct LocalDisk;

impl Disk for LocalDisk {
    fn list(&self, folder: &Path) -> io::Result<Vec<String>> {
        match fs_err::read_dir(folder) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            entries => entries?.map(|it| Ok(it?.file_name().to_string_lossy().into())).collect(),
        }
    }

    fn read(&self, path: &Path) -> io::Result<Bytes> {
        Ok(fs_err::read(path)?.into())
    }

    fn create(&self, path: &Path) -> io::Result<Box<dyn Appender>> {
        path.parent().map(fs_err::create_dir_all).transpose()?;
        Ok(Box::new(fs_err::File::create(path)?))
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs_err::remove_file(path)
    }

    fn sync(&self, path: &Path) -> io::Result<()> {
        fs_err::File::open(path)?.sync_all()
    }

    fn free_bytes(&self, path: &Path) -> io::Result<u64> {
        let system = rustix::fs::statvfs(path)?;
        Ok(system.f_bavail.saturating_mul(system.f_frsize))
    }
}

impl Appender for fs_err::File {
    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.write_all(bytes)
    }

    fn sync(&mut self) -> io::Result<()> {
        self.sync_data()
    }
}
