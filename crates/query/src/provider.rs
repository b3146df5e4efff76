//! A pinned table for DataFusion: its files and its tail, pruned by time, into the stock scans.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Int64Array, UInt64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::pruning::PruningStatistics;
use datafusion::common::stats::Precision;
use datafusion::common::{Column, DFSchema, DataFusionError, Result, ScalarValue, Statistics};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::memory::MemorySourceConfig;
use datafusion::datasource::physical_plan::parquet::{
    CachedParquetFileReaderFactory, ParquetRowSelection,
};
use datafusion::datasource::physical_plan::{FileScanConfigBuilder, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::datasource::{TableType, provider_as_source, source_as_provider};
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, LogicalPlanBuilder, TableProviderFilterPushDown, TableScan};
use datafusion::parquet::arrow::arrow_reader::RowSelection;
use datafusion::physical_optimizer::pruning::PruningPredicateBuilder;
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::union::UnionExec;
use penstock_project::Name;
use penstock_store::{Chunk, DataFile, Pinned, Snapshot, with_schema};
use penstock_timeline::{Bucket, NULL_TIME};

use crate::meter::{Meter, Metered};

pub(crate) const LAKE_URL: &str = "lake://penstock";

#[derive(Clone, Debug)]
pub struct StoredTable {
    pub name: Name,
    pub pinned: Pinned,
    pub is_view: bool,
    /// Stands for the view's `_live`, which must be written out before the plan runs.
    pub is_live: bool,
    /// For a view whose times are the starts of buckets, those buckets.
    pub bucket: Option<Bucket>,
    schema: SchemaRef,
}

impl StoredTable {
    /// Reads `pinned` with the columns of `stored`.
    pub(crate) fn new(
        name: Name,
        pinned: Pinned,
        stored: &Schema,
        is_visible: impl Fn(&str) -> bool,
    ) -> Self {
        // String views are read from Parquet without copying.
        let for_queries = |field: &FieldRef| match field.data_type() {
            DataType::Utf8 => Arc::new(Field::new(field.name(), DataType::Utf8View, true)),
            _ => field.clone(),
        };
        let fields = stored.fields().iter().filter(|field| is_visible(field.name()));
        let schema = Arc::new(Schema::new(fields.map(for_queries).collect::<Vec<_>>()));
        StoredTable { name, pinned, is_view: false, is_live: false, bucket: None, schema }
    }

    /// A materialized view as it is published.
    pub fn of_view(name: Name, pinned: Pinned) -> Self {
        let schema = pinned.snapshot.spec.schema.clone();
        StoredTable { is_view: true, ..StoredTable::new(name, pinned, &schema, |_| true) }
    }

    /// Every column of a snapshot.
    pub fn scan_of(snapshot: Arc<Snapshot>) -> Result<LogicalPlanBuilder> {
        let (name, schema) = (Name::new(None, "rows"), snapshot.spec.schema.clone());
        let table = StoredTable::new(name, snapshot.into(), &schema, |_| true);
        LogicalPlanBuilder::scan("rows", provider_as_source(Arc::new(table)), None)
    }

    pub fn of_scan(scan: &TableScan) -> Option<StoredTable> {
        source_as_provider(&scan.source).ok()?.downcast_ref::<StoredTable>().cloned()
    }

    /// For each file, and then each chunk of the tail, whether it may have rows that pass.
    fn may_match(&self, session: &dyn Session, filters: &[Expr]) -> Result<Vec<bool>> {
        let all = || vec![true; self.num_containers()];
        let Some(filter) = conjunction(filters.iter().cloned()) else { return Ok(all()) };
        let predicate =
            session.create_physical_expr(filter, &DFSchema::try_from(self.schema.clone())?)?;
        let pruning =
            PruningPredicateBuilder::new().with_file_schema(self.schema.clone()).build(predicate);
        pruning.map_or_else(|| Ok(all()), |pruning| pruning.prune(self))
    }

    fn scan_files(
        &self,
        session: &dyn Session,
        files: &[&DataFile],
        projection: Option<&[usize]>,
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        // Joins build their hash table on the side with fewer rows.
        let rows =
            files.iter().map(|file| file.rows as usize - self.pinned.outdated(file).len()).sum();
        let statistics =
            Statistics::new_unknown(&self.schema).with_num_rows(Precision::Exact(rows));
        let located = files.iter().map(|file| {
            let located =
                PartitionedFile::new(self.pinned.snapshot.path(file).to_string(), file.bytes);
            match self.pinned.outdated(file) {
                [] => located,
                outdated => located.with_extension(all_but(outdated, file.rows as usize)),
            }
        });
        let mut source = ParquetSource::new(self.schema.clone());
        // A user's query. Footers are kept for the next one, as files never change.
        if let Some(meter) = Meter::current() {
            let footers = session.runtime_env().cache_manager.get_file_metadata_cache();
            let readers = CachedParquetFileReaderFactory::new(
                self.pinned.snapshot.lake.storage.clone(),
                footers,
            );
            source = source.with_parquet_file_reader_factory(Arc::new(Metered(readers, meter)));
        }
        let config = FileScanConfigBuilder::new(ObjectStoreUrl::parse(LAKE_URL)?, Arc::new(source))
            .with_file_group(located.collect())
            .with_statistics(statistics)
            .with_projection_indices(projection.map(Vec::from))?
            .with_limit(limit);
        Ok(DataSourceExec::from_data_source(config.build()))
    }

    /// A figure for each file, and then `None` for each chunk.
    fn of_files<T>(
        &self,
        figure: impl Fn(&DataFile) -> Option<T>,
    ) -> impl Iterator<Item = Option<T>> {
        let chunks = self.pinned.tail.iter().map(|_| None);
        self.pinned.snapshot.files.iter().map(figure).chain(chunks)
    }

    fn is_time(&self, column: &Column) -> bool {
        self.pinned.snapshot.spec.time.as_ref() == Some(&column.name)
    }

    fn time_bounds(&self, column: &Column, side: fn((i64, i64)) -> i64) -> Option<ArrayRef> {
        let field =
            self.schema.field_with_name(&column.name).ok().filter(|_| self.is_time(column))?;
        let is_instant = matches!(field.data_type(), DataType::Timestamp(..));
        let of_chunk = |chunk: &Arc<Chunk>| {
            let range = chunk.times.hull().filter(|it| is_instant && it.start != NULL_TIME)?;
            Some((range.start, range.end - 1))
        };
        let files = self.pinned.snapshot.files.iter().map(|file| file.time_bounds);
        let bounds = files.chain(self.pinned.tail.iter().map(of_chunk));
        let bounds: Int64Array = bounds.map(|bounds| bounds.map(side)).collect();
        cast(&bounds, field.data_type()).ok()
    }
}

#[async_trait]
impl TableProvider for StoredTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Base
    }

    fn supports_filters_pushdown(
        &self,
        filters: &[&Expr],
    ) -> Result<Vec<TableProviderFilterPushDown>> {
        Ok(vec![TableProviderFilterPushDown::Inexact; filters.len()])
    }

    async fn scan(
        &self,
        session: &dyn Session,
        projection: Option<&[usize]>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        // Other filters cannot prune here, and may hold subqueries that have no value yet.
        let on_time = |filter: &&Expr| {
            let columns = filter.column_refs();
            !columns.is_empty() && columns.iter().all(|column| self.is_time(column))
        };
        let time_filters: Vec<Expr> = filters.iter().filter(on_time).cloned().collect();
        let may_match = self.may_match(session, &time_filters)?;
        let (files, chunks) = may_match.split_at(self.pinned.snapshot.files.len());
        let files: Vec<_> = chosen(&self.pinned.snapshot.files, files).collect();
        let stored = self.scan_files(session, &files, projection, limit)?;
        let schema = stored.schema();
        let tail =
            chosen(&self.pinned.tail, chunks).map(|chunk| with_schema(&chunk.batch, &schema));
        let tail = tail
            .collect::<Result<Vec<_>, _>>()
            .map_err(|it| DataFusionError::External(it.into()))?;
        if tail.is_empty() {
            return Ok(stored);
        }
        UnionExec::try_new(vec![stored, MemorySourceConfig::try_new_exec(&[tail], schema, None)?])
    }
}

fn all_but(positions: &[u32], rows: usize) -> ParquetRowSelection {
    let starts = [0].into_iter().chain(positions.iter().map(|it| *it as usize + 1));
    let ends = positions.iter().map(|it| *it as usize).chain([rows]);
    RowSelection::from_consecutive_ranges(starts.zip(ends).map(|(start, end)| start..end), rows)
        .into()
}

fn chosen<'a, T>(items: &'a [T], flags: &[bool]) -> impl Iterator<Item = &'a T> {
    items.iter().zip(flags).filter(|(_, flag)| **flag).map(|(item, _)| item)
}

impl PruningStatistics for StoredTable {
    fn num_containers(&self) -> usize {
        self.pinned.snapshot.files.len() + self.pinned.tail.len()
    }

    fn min_values(&self, column: &Column) -> Option<ArrayRef> {
        self.time_bounds(column, |(least, _)| least)
    }

    fn max_values(&self, column: &Column) -> Option<ArrayRef> {
        self.time_bounds(column, |(_, greatest)| greatest)
    }

    fn null_counts(&self, column: &Column) -> Option<ArrayRef> {
        let count = |file: &DataFile| match (file.has_null_time, file.time_bounds) {
            (false, _) => Some(0),
            (true, None) => Some(file.rows),
            (true, Some(_)) => None,
        };
        self.is_time(column).then(|| Arc::new(self.of_files(count).collect::<UInt64Array>()) as _)
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        Some(Arc::new(self.of_files(|file| Some(file.rows)).collect::<UInt64Array>()))
    }

    fn contained(&self, _: &Column, _: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        None
    }
}
