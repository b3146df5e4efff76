//! Storage that fails at a chosen step.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use async_trait::async_trait;
use futures::StreamExt;
use futures::stream::BoxStream;
use object_store::path::Path;
use object_store::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The write and all after it are lost, as in a crash.
    Crash,
    /// The write is lost, and later ones work.
    Refused,
    /// The write lands, but its answer is lost.
    Unanswered,
}

/// Counts writes, and fails one of them.
#[derive(Debug)]
pub struct Steps {
    taken: AtomicUsize,
    failing: usize,
    fault: Fault,
}

impl Steps {
    pub fn failing(failing: usize, fault: Fault) -> Arc<Self> {
        Arc::new(Steps { taken: 0.into(), failing, fault })
    }

    pub fn sound() -> Arc<Self> {
        Steps::failing(usize::MAX, Fault::Refused)
    }

    pub fn has_failed(&self) -> bool {
        self.taken.load(Ordering::SeqCst) > self.failing
    }

    pub fn is_cut_off(&self) -> bool {
        self.fault == Fault::Crash && self.has_failed()
    }

    /// Whether the next write lands, and whether it is said to.
    pub fn take(&self) -> (bool, bool) {
        let fails = self.taken.fetch_add(1, Ordering::SeqCst) == self.failing || self.is_cut_off();
        (!fails || self.fault == Fault::Unanswered, !fails)
    }

    pub fn over(self: &Arc<Self>, inner: Arc<dyn ObjectStore>) -> Arc<dyn ObjectStore> {
        Arc::new(FaultyStorage { inner, steps: self.clone() })
    }
}

#[derive(Debug)]
struct FaultyStorage {
    inner: Arc<dyn ObjectStore>,
    steps: Arc<Steps>,
}

fn injected() -> Error {
    Error::Generic { store: "test", source: "injected failure".into() }
}

impl std::fmt::Display for FaultyStorage {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.inner.fmt(out)
    }
}

#[async_trait]
impl ObjectStore for FaultyStorage {
    async fn put_opts(
        &self,
        path: &Path,
        payload: PutPayload,
        options: PutOptions,
    ) -> Result<PutResult> {
        let (lands, is_answered) = self.steps.take();
        let result =
            if lands { self.inner.put_opts(path, payload, options).await } else { Err(injected()) };
        if is_answered { result } else { Err(injected()) }
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.inner.put_multipart_opts(path, options).await
    }

    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        self.inner.get_opts(path, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let steps = self.steps.clone();
        let allowed = move |path| if steps.is_cut_off() { Err(injected()) } else { path };
        self.inner.delete_stream(paths.map(allowed).boxed())
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.inner.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.inner.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.inner.copy_opts(from, to, options).await
    }
}
