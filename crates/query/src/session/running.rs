//! From a plan to its rows.

use std::sync::Arc;

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::{DataFusionError, Result};
use datafusion::execution::SendableRecordBatchStream;
use datafusion::logical_expr::{LogicalPlan, ident};
use datafusion::physical_plan::execute_stream;
use futures::StreamExt;
use penstock_ingest::{Batches, Sorter};
use penstock_store::Snapshot;
use tokio::runtime::Handle;

use crate::{Session, StoredTable, conform, fence};

pub type Stop = tokio_util::sync::CancellationToken;

/// How one query is run.
#[derive(Clone, Copy)]
pub struct Effort {
    /// With one, the query runs on the thread that reads its rows.
    pub threads: usize,
    /// Hash joins are the fastest, but unlike sort-merge joins cannot spill to disk.
    pub hash_joins: bool,
}

/// A query's result, computed as it is read.
pub struct Rows {
    stream: Option<SendableRecordBatchStream>,
    pub schema: SchemaRef,
    runtime: Handle,
    stop: Stop,
}

impl Session {
    pub fn full_effort(&self) -> Effort {
        Effort { threads: self.threads, hash_joins: true }
    }

    pub fn run(&self, plan: &LogicalPlan, effort: Effort) -> Result<Rows> {
        self.execute(&self.optimize(plan)?, effort)
    }

    pub fn optimize(&self, plan: &LogicalPlan) -> Result<LogicalPlan> {
        self.check_stop()?;
        let state = self.state();
        let passed = fence::let_through(state.optimize(plan)?)?;
        if passed.transformed { state.optimize(&passed.data) } else { Ok(passed.data) }
    }

    pub fn check_stop(&self) -> Result<()> {
        if self.stop.is_cancelled() { Err(stopped()) } else { Ok(()) }
    }

    /// Runs a plan that is optimised already.
    pub fn execute(&self, plan: &LogicalPlan, effort: Effort) -> Result<Rows> {
        let mut state = self.state();
        let options = state.config_mut().options_mut();
        // DataFusion plans a sort-merge join only across partitions.
        options.execution.target_partitions =
            effort.threads.max(if effort.hash_joins { 1 } else { 2 });
        options.optimizer.prefer_hash_join = effort.hash_joins;
        if !effort.hash_joins {
            options.optimizer.hash_join_single_partition_threshold = 0;
            options.optimizer.hash_join_single_partition_threshold_rows = 0;
        }
        let runtime = self.lake.runtime.clone();
        let stream = runtime.block_on(async {
            execute_stream(
                state.query_planner().create_physical_plan(plan, &state).await?,
                state.task_ctx(),
            )
        })?;
        Ok(Rows { schema: stream.schema(), stream: Some(stream), runtime, stop: self.stop.clone() })
    }
}

/// Like a failure of storage, it is not the query's fault.
fn stopped() -> DataFusionError {
    std::io::Error::new(std::io::ErrorKind::Interrupted, "the query was stopped").into()
}

impl Sorter for Session {
    fn sort(&self, table: &Snapshot, columns: &[&str]) -> anyhow::Result<Batches> {
        let rows = StoredTable::scan_of(Arc::new(table.clone()))?;
        let plan = rows.sort(columns.iter().map(|&name| ident(name).sort(true, true)))?.build()?;
        let schema = table.spec.schema.clone();
        Ok(Box::new(
            self.run(&plan, self.full_effort())?.map(move |batch| Ok(conform(&batch?, &schema)?)),
        ))
    }
}

impl Iterator for Rows {
    type Item = Result<RecordBatch>;

    fn next(&mut self) -> Option<Self::Item> {
        let next = self.stop.run_until_cancelled(self.stream.as_mut()?.next());
        let batch = self.runtime.block_on(next).unwrap_or_else(|| Some(Err(stopped())));
        if !matches!(batch, Some(Ok(_))) {
            // Frees the query's memory now, and never polls a finished stream.
            self.stream = None;
        }
        batch
    }
}
