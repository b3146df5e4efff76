//! Clears a slice of `check` and `unique` as its rows go by, which spares reading them again. A
//! slice that it does not clear is left to the audits' queries.

use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::SchemaRef;
use datafusion::common::hash_utils::{RandomState, create_hashes};
use datafusion::common::{DFSchema, Result};
use datafusion::logical_expr::{Expr, LogicalPlan};
use datafusion::physical_plan::PhysicalExpr;
use penstock_query::Session;
use penstock_store::{instants, with_schema};
use penstock_timeline::{Bucket, Range};

use crate::Materialized;

/// Of hashes in memory. The query can spill.
const MOST_ROWS: usize = 4 << 20;

/// The condition that offending rows meet, over just the columns that it reads.
pub(super) struct Offence(Arc<dyn PhysicalExpr>, SchemaRef);

impl Offence {
    /// From the query of a `check`.
    pub fn of(session: &Session, plan: &LogicalPlan) -> Option<Self> {
        let LogicalPlan::Filter(filter) = plan.inputs().first()? else { return None };
        let (read, all) = (filter.predicate.column_refs(), filter.input.schema());
        let fields = all
            .iter()
            .filter(|field| Expr::from(*field).try_as_col().is_some_and(|it| read.contains(it)));
        let fields = fields.map(|(qualifier, field)| (qualifier.cloned(), field.clone())).collect();
        let schema =
            DFSchema::new_with_metadata(fields, arrow::datatypes::Metadata::default()).ok()?;
        let condition = session.physical_expression(filter.predicate.clone(), &schema).ok()?;
        Some(Offence(condition, schema.inner().clone()))
    }

    fn is_in(&self, rows: &RecordBatch) -> anyhow::Result<bool> {
        let verdicts =
            self.0.evaluate(&with_schema(rows, &self.1)?)?.into_array(rows.num_rows())?;
        Ok(verdicts.as_boolean_opt().is_none_or(|it| it.true_count() > 0))
    }
}

pub(crate) struct Sieve<'a> {
    offence: Option<&'a Offence>,
    key: Option<&'a [String]>,
    time: Option<(usize, Bucket)>,
    /// Of each row's key and interval.
    hashes: Vec<u64>,
    is_in_doubt: bool,
}

impl<'a> Sieve<'a> {
    pub fn of(view: &'a Materialized) -> Self {
        Sieve {
            offence: view.audits.list.iter().find_map(|audit| audit.offence.as_ref()),
            key: view.audits.list.iter().find_map(|audit| audit.unique.as_deref()),
            time: view.spec.time_position().zip(view.time.map(|time| time.interval)),
            hashes: Vec::new(),
            is_in_doubt: false,
        }
    }

    pub fn add(&mut self, rows: &RecordBatch) {
        self.is_in_doubt = self.is_in_doubt
            || self.offence.is_some_and(|it| it.is_in(rows).unwrap_or(true))
            || self
                .key
                .is_some_and(|key| self.hashes.len() >= MOST_ROWS || self.hash(key, rows).is_err());
    }

    fn hash(&mut self, key: &[String], rows: &RecordBatch) -> Result<()> {
        let start = self.hashes.len();
        self.hashes.resize(start + rows.num_rows(), 0);
        let hashes = &mut self.hashes[start..];
        create_hashes(key.iter().map(|name| &rows[name]), &RandomState::default(), hashes)?;
        if let Some((time, interval)) = self.time {
            let mut around = Range::new(0, 0);
            for (hash, time) in hashes.iter_mut().zip(&instants(rows.column(time), interval.zone)) {
                around = if around.contains(*time) { around } else { interval.around(*time) };
                *hash ^= around.start as u64;
            }
        }
        Ok(())
    }

    pub fn clears(mut self) -> bool {
        self.hashes.sort_unstable();
        !self.is_in_doubt && self.hashes.is_sorted_by(|a, b| a < b)
    }
}
