//! A query's scans, each with its time map.

use std::collections::HashSet;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, TimeUnit};
use datafusion::common::Result;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan};
use penstock_project::hidden;
use penstock_query::{Session, StoredTable};
use penstock_timeline::TimeMap;

use crate::Scan;
use crate::analysis::{self, scan_id};

/// Gives each scan a source of its own, as one table may be read twice with different maps. The
/// maps are not known yet.
pub(crate) fn identify_scans(plan: LogicalPlan) -> Result<(LogicalPlan, Vec<Scan>)> {
    let (named, mut scans) = (columns_named(&plan)?, Vec::new());
    let plan = plan.transform_up_with_subqueries(|node| {
        let LogicalPlan::TableScan(scan) = &node else { return Ok(Transformed::no(node)) };
        let Some(table) = StoredTable::of_scan(scan) else { return Ok(Transformed::no(node)) };
        let (input, spec) = (table.name.clone(), &table.pinned.snapshot.spec);
        let columns =
            spec.schema.fields().iter().filter(|it| named.contains(it.name())).cloned().collect();
        let time = spec.time.clone();
        let source = provider_as_source(Arc::new(table));
        scans.push(Scan {
            input,
            map: TimeMap::UNKNOWN,
            cause: None,
            columns,
            reads: None,
            is_history: false,
            is_ignored: false,
            time,
            id: scan_id(&source),
        });
        Ok(Transformed::yes(LogicalPlan::TableScan(TableScan { source, ..scan.clone() })))
    })?;
    let histories = analysis::history_scans(&plan.data);
    scans.iter_mut().for_each(|scan| scan.is_history = histories.contains(&scan.id));
    Ok((plan.data, scans))
}

/// Finds what each scan of a keyed table reads, once the optimiser has dropped the rest.
pub(crate) fn find_reads(session: &Session, plan: &LogicalPlan, scans: &mut [Scan]) -> Result<()> {
    let mut keyed = HashSet::new();
    plan.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node
            && StoredTable::of_scan(scan).is_some_and(|it| !it.pinned.snapshot.spec.key.is_empty())
        {
            keyed.insert(scan_id(&scan.source));
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    let histories = scans
        .iter()
        .filter(|it| it.is_history && it.is_mapped() && analysis::hides_boundaries(plan));
    keyed.extend(histories.map(|it| it.id));
    if keyed.is_empty() {
        return Ok(());
    }
    session.optimize(plan)?.apply_with_subqueries(|node| {
        if let LogicalPlan::TableScan(scan) = node
            && let Some(known) = scans
                .iter_mut()
                .find(|it| it.id == scan_id(&scan.source))
                .filter(|it| keyed.contains(&it.id))
        {
            let names = scan.projected_schema.fields().iter().map(|it| it.name().clone());
            let is_own =
                |name: &String| !hidden::ALL.contains(&name.as_str()) && name != hidden::OPERATION;
            known
                .reads
                .get_or_insert_default()
                .extend(names.filter(|it| !known.is_history || is_own(it)));
        }
        Ok(TreeNodeRecursion::Continue)
    })?;
    Ok(())
}

fn columns_named(plan: &LogicalPlan) -> Result<HashSet<String>> {
    let mut names = HashSet::new();
    let mut note = |expr: &Expr| {
        if let Expr::Column(column) | Expr::OuterReferenceColumn(_, column) = expr {
            names.insert(column.name.clone());
        }
        Ok(TreeNodeRecursion::Continue)
    };
    plan.apply_with_subqueries(|node| node.apply_expressions(|expr| expr.apply(&mut note)))?;
    Ok(names)
}

/// Finds the maps from the plan's time `column`, or else notes why it has none.
pub(crate) fn map_scans(
    session: &Session,
    plan: &LogicalPlan,
    column: Result<usize, &str>,
    scans: &mut [Scan],
) {
    let mut maps = column.map(|column| analysis::time_maps(session, plan, column));
    for scan in scans {
        let outcome = match &mut maps {
            Ok(maps) => {
                maps.remove(&scan.id).unwrap_or_else(|| Err("it is read in a subquery".into()))
            }
            Err(why) => Err(why.to_string()),
        };
        (scan.map, scan.cause) = (outcome.clone().unwrap_or(TimeMap::UNKNOWN), outcome.err());
    }
}

pub(crate) fn holds_time(field: &Field) -> bool {
    use TimeUnit::{Microsecond, Nanosecond};
    matches!(
        field.data_type(),
        DataType::Timestamp(Microsecond | Nanosecond, Some(_)) | DataType::Date32
    )
}

/// The first column that bounds the most scans. With no map at all, the first time column still
/// explains to `plan` what is in the way.
pub(crate) fn best_time_column(session: &Session, plan: &LogicalPlan) -> Option<usize> {
    let fields = plan.schema().fields();
    let candidates: Vec<usize> = (0..fields.len()).filter(|at| holds_time(&fields[*at])).collect();
    // Of a day and its month, the one that closes sooner.
    let rank = |at: &usize| {
        let maps = analysis::time_maps(session, plan, *at);
        let bounded = maps.values().flatten().filter(|it| it.is_bounded()).count();
        let width = analysis::Lineage(session).bucket(plan, *at).map(|it| it.nominal_width());
        (std::cmp::Reverse(bounded), width.filter(|_| has_window(plan)))
    };
    candidates.into_iter().min_by_key(rank)
}

fn has_window(plan: &LogicalPlan) -> bool {
    plan.exists(|node| Ok(matches!(node, LogicalPlan::Window(_)))).unwrap_or(false)
}
