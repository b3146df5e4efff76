//! A Delta snapshot as a DataFusion table: its file list, pruned by time, into the stock scan.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::array::{ArrayRef, BooleanArray, Int64Array, UInt64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Schema, SchemaRef};
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::pruning::PruningStatistics;
use datafusion::common::stats::Precision;
use datafusion::common::{Column, DFSchema, Result, ScalarValue, Statistics};
use datafusion::datasource::listing::PartitionedFile;
use datafusion::datasource::physical_plan::{FileScanConfigBuilder, ParquetSource};
use datafusion::datasource::source::DataSourceExec;
use datafusion::datasource::{TableType, source_as_provider};
use datafusion::execution::object_store::ObjectStoreUrl;
use datafusion::logical_expr::utils::conjunction;
use datafusion::logical_expr::{Expr, TableProviderFilterPushDown, TableScan};
use datafusion::physical_optimizer::pruning::PruningPredicateBuilder;
use datafusion::physical_plan::ExecutionPlan;
use penstock_project::Name;
use penstock_store::{DataFile, Snapshot};
use penstock_timeline::Bucket;

pub(crate) const LAKE_URL: &str = "lake://penstock";

#[derive(Clone, Debug)]
pub struct StoredTable {
    pub name: Name,
    pub snapshot: Arc<Snapshot>,
    /// For a view whose times are the starts of buckets, those buckets.
    pub bucket: Option<Bucket>,
    schema: SchemaRef,
}

impl StoredTable {
    pub(crate) fn new(
        name: Name,
        snapshot: Arc<Snapshot>,
        is_visible: impl Fn(&str) -> bool,
    ) -> Self {
        // String views are read from Parquet without copying.
        let for_queries = |field: &FieldRef| match field.data_type() {
            DataType::Utf8 => Arc::new(Field::new(field.name(), DataType::Utf8View, true)),
            _ => field.clone(),
        };
        let fields = snapshot.spec.schema.fields().iter().filter(|field| is_visible(field.name()));
        let schema = Arc::new(Schema::new(fields.map(for_queries).collect::<Vec<_>>()));
        StoredTable { name, snapshot, bucket: None, schema }
    }

    pub fn of_scan(scan: &TableScan) -> Option<StoredTable> {
        source_as_provider(&scan.source).ok()?.downcast_ref::<StoredTable>().cloned()
    }

    fn files_matching(&self, session: &dyn Session, filters: &[Expr]) -> Result<Vec<&DataFile>> {
        let files = self.snapshot.files.iter();
        let Some(filter) = conjunction(filters.iter().cloned()) else { return Ok(files.collect()) };
        let predicate =
            session.create_physical_expr(filter, &DFSchema::try_from(self.schema.clone())?)?;
        let pruning =
            PruningPredicateBuilder::new().with_file_schema(self.schema.clone()).build(predicate);
        let may_match = pruning.map(|pruning| pruning.prune(self)).transpose()?;
        Ok(files
            .zip(0..)
            .filter(|(_, at)| may_match.as_ref().is_none_or(|it| it[*at]))
            .map(|(file, _)| file)
            .collect())
    }

    fn is_time(&self, column: &Column) -> bool {
        self.snapshot.spec.time.as_ref() == Some(&column.name)
    }

    fn time_bounds(&self, column: &Column, side: fn((i64, i64)) -> i64) -> Option<ArrayRef> {
        let field =
            self.schema.field_with_name(&column.name).ok().filter(|_| self.is_time(column))?;
        let bounds: Int64Array =
            self.snapshot.files.iter().map(|file| file.time_bounds.map(side)).collect();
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
        projection: Option<&Vec<usize>>,
        filters: &[Expr],
        limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        // Other filters cannot prune here, and may hold subqueries that have no value yet.
        let on_time = |filter: &&Expr| {
            let columns = filter.column_refs();
            !columns.is_empty() && columns.iter().all(|column| self.is_time(column))
        };
        let time_filters: Vec<Expr> = filters.iter().filter(on_time).cloned().collect();
        let files = self.files_matching(session, &time_filters)?;
        // Joins build their hash table on the side with fewer rows.
        let rows = files.iter().map(|file| file.rows as usize).sum();
        let statistics =
            Statistics::new_unknown(&self.schema).with_num_rows(Precision::Exact(rows));
        let located = files
            .iter()
            .map(|file| PartitionedFile::new(self.snapshot.path(file).to_string(), file.bytes));
        let source = Arc::new(ParquetSource::new(self.schema.clone()));
        let config = FileScanConfigBuilder::new(ObjectStoreUrl::parse(LAKE_URL)?, source)
            .with_file_group(located.collect())
            .with_statistics(statistics)
            .with_projection_indices(projection.cloned())?
            .with_limit(limit);
        Ok(DataSourceExec::from_data_source(config.build()))
    }
}

impl PruningStatistics for StoredTable {
    fn num_containers(&self) -> usize {
        self.snapshot.files.len()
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
        self.is_time(column)
            .then(|| Arc::new(self.snapshot.files.iter().map(count).collect::<UInt64Array>()) as _)
    }

    fn row_counts(&self) -> Option<ArrayRef> {
        Some(Arc::new(UInt64Array::from_iter_values(
            self.snapshot.files.iter().map(|file| file.rows),
        )))
    }

    fn contained(&self, _: &Column, _: &HashSet<ScalarValue>) -> Option<BooleanArray> {
        None
    }
}
