use anyhow::Result;
use tokio::runtime::{Builder, Handle};

use crate::Caller;

/// A Tokio runtime that any thread may drop, even one of another runtime.
pub(crate) struct Runtime(Option<tokio::runtime::Runtime>);

impl Runtime {
    pub fn new(threads: usize, adjust: impl FnOnce(&mut Builder)) -> Result<Self> {
        let mut builder = Builder::new_multi_thread();
        builder.worker_threads(threads).thread_stack_size(penstock_query::STACK_BYTES);
        adjust(builder.enable_time());
        Ok(Runtime(Some(builder.build()?)))
    }

    pub fn handle(&self) -> Handle {
        self.0.as_ref().expect("it is there until the drop").handle().clone()
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        // Its threads are joined, as detaching them while they end can crash; see `Caller::spawn`.
        let runtime = self.0.take();
        let _ = Caller::spawn(move || drop(runtime));
    }
}
