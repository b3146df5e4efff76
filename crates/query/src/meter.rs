//! What one query uses: processor time on every thread, and the bytes that it reads.

use std::any::Any;
use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use datafusion::common::runtime::{JoinSetTracer, set_join_set_tracer};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::ParquetFileReaderFactory;
use datafusion::parquet::arrow::arrow_reader::ArrowReaderOptions;
use datafusion::parquet::arrow::async_reader::AsyncFileReader;
use datafusion::parquet::errors::{ParquetError, Result};
use datafusion::parquet::file::metadata::ParquetMetaData;
use datafusion::physical_plan::metrics::ExecutionPlanMetricsSet;
use futures::future::{BoxFuture, poll_fn};
use rustix::time::{ClockId, clock_gettime};

#[derive(Debug)]
pub struct Meter {
    nanoseconds: AtomicU64,
    bytes: AtomicU64,
    most_bytes: u64,
}

thread_local!(static CURRENT: RefCell<Option<Arc<Meter>>> = const { RefCell::new(None) });

fn thread_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

impl Meter {
    pub fn new(most_bytes: Option<usize>) -> Arc<Self> {
        // It stays from the first time on.
        let _ = set_join_set_tracer(&Inheriting);
        let most_bytes = most_bytes.map_or(u64::MAX, |it| it as u64);
        Arc::new(Meter { nanoseconds: 0.into(), bytes: 0.into(), most_bytes })
    }

    pub(crate) fn current() -> Option<Arc<Meter>> {
        CURRENT.with_borrow(Clone::clone)
    }

    /// Counts `work`, and every task that DataFusion starts from it.
    pub fn during<T>(self: &Arc<Self>, work: impl FnOnce() -> T) -> T {
        struct Restore(Option<Arc<Meter>>, Duration);
        impl Drop for Restore {
            fn drop(&mut self) {
                let spent = thread_time().saturating_sub(self.1).as_nanos() as u64;
                CURRENT
                    .replace(self.0.take())
                    .map(|meter| meter.nanoseconds.fetch_add(spent, Relaxed));
            }
        }
        let _restore = Restore(CURRENT.replace(Some(self.clone())), thread_time());
        work()
    }

    pub fn cpu_time(&self) -> Duration {
        Duration::from_nanos(self.nanoseconds.load(Relaxed))
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.load(Relaxed)
    }

    pub fn has_read_too_much(&self) -> bool {
        self.bytes() > self.most_bytes
    }
}

struct Inheriting;

type Output = Box<dyn Any + Send>;

impl JoinSetTracer for Inheriting {
    fn trace_future(&self, mut task: BoxFuture<'static, Output>) -> BoxFuture<'static, Output> {
        let Some(meter) = Meter::current() else { return task };
        Box::pin(poll_fn(move |context| meter.during(|| task.as_mut().poll(context))))
    }

    fn trace_block(
        &self,
        task: Box<dyn FnOnce() -> Output + Send>,
    ) -> Box<dyn FnOnce() -> Output + Send> {
        let Some(meter) = Meter::current() else { return task };
        Box::new(move || meter.during(task))
    }
}

/// Readers of Parquet files, or one of them, that a meter counts and limits.
#[derive(Debug)]
pub(crate) struct Metered<T>(pub T, pub Arc<Meter>);

impl<T: ParquetFileReaderFactory> ParquetFileReaderFactory for Metered<T> {
    fn create_reader(
        &self,
        partition: usize,
        file: PartitionedFile,
        footer_size: Option<usize>,
        metrics: &ExecutionPlanMetricsSet,
    ) -> datafusion::common::Result<Box<dyn AsyncFileReader + Send>> {
        Ok(Box::new(Metered(
            self.0.create_reader(partition, file, footer_size, metrics)?,
            self.1.clone(),
        )))
    }
}

impl AsyncFileReader for Metered<Box<dyn AsyncFileReader + Send>> {
    fn get_bytes(&mut self, range: Range<u64>) -> BoxFuture<'_, Result<Bytes>> {
        Box::pin(async { Ok(self.get_byte_ranges(vec![range]).await?.remove(0)) })
    }

    fn get_byte_ranges(&mut self, ranges: Vec<Range<u64>>) -> BoxFuture<'_, Result<Vec<Bytes>>> {
        self.1.bytes.fetch_add(ranges.iter().map(|it| it.end - it.start).sum(), Relaxed);
        match self.1.has_read_too_much() {
            true => Box::pin(async {
                Err(ParquetError::General("the limit of the scan is reached".into()))
            }),
            false => self.0.get_byte_ranges(ranges),
        }
    }

    fn get_metadata<'a>(
        &'a mut self,
        options: Option<&'a ArrowReaderOptions>,
    ) -> BoxFuture<'a, Result<Arc<ParquetMetaData>>> {
        self.0.get_metadata(options)
    }
}
