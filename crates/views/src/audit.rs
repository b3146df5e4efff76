//! Every audit becomes a query over the view, as it would be once the new rows were published.

mod examine;
mod sieve;

use std::sync::Arc;

use arrow::array::Int64Array;
use arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::logical_expr::{
    ColumnarValue, Expr, LogicalPlan, LogicalPlanBuilder, Volatility, create_udf, ident, lit,
};
use datafusion::sql::sqlparser::ast::{Query, Statement};
use penstock_project::{Audit, AuditRule, Diagnostic, Name, Site, SourceFile};
use penstock_query::{Catalog, Session};
use penstock_store::instants;
use penstock_timeline::{Bucket, TimeMap};

pub(crate) use examine::Examiner;
pub(crate) use sieve::Sieve;

use crate::analysis::Lineage;
use crate::compile::identity::{Expansion, PlainViews, hash};
use crate::compile::mapping;
use crate::{Materialized, Scan};

#[derive(Default)]
pub(crate) struct Audits {
    list: Vec<Planned>,
    /// Empty if there are none.
    pub hash: String,
}

struct Planned {
    name: String,
    blocks: bool,
    /// Gives the offending rows; or with `min_rows`, the rows to count.
    plan: LogicalPlan,
    min_rows: Option<u64>,
    unique: Option<Vec<String>>,
    offence: Option<sieve::Offence>,
    scans: Vec<Scan>,
    /// The column that tells which interval a row is about.
    time: Option<usize>,
}

impl Audits {
    /// `catalog` has the view already.
    pub fn compile(
        session: &Session,
        catalog: &Catalog,
        plain: &PlainViews,
        view: &Materialized,
        audits: &[Audit],
    ) -> Result<Self, Diagnostic> {
        let (mut list, mut identities) = (Vec::new(), Vec::new());
        for audit in audits {
            let plan = |query: &Query, site: &Site| {
                let expansion = Expansion::of(session, query, site, plain);
                if let Some((what, site)) = expansion.volatile_part {
                    return Err(site.error(format!("an audit cannot use {what}")).help(
                        "its result changes from run to run, but an interval is audited only when it changes",
                    ));
                }
                Ok((
                    session.plan(catalog, Statement::Query(query.clone().into()), site)?,
                    expansion.hash.to_string(),
                ))
            };
            let (plan, rule) = match &audit.rule {
                AuditRule::Named(query) => plan(query, &audit.site)?,
                AuditRule::Check(query, site) => {
                    plan(query, site).map_err(|it| audit.site.adopt(it))?
                }
                AuditRule::Unique(columns) => (
                    duplicates(
                        session,
                        all_rows(session, catalog, view)?,
                        view,
                        columns,
                        &audit.site,
                    )?,
                    columns.join(","),
                ),
                AuditRule::MinRows(least) => (all_rows(session, catalog, view)?, least.to_string()),
            };
            identities.push(format!("{} {} {rule}", audit.name, audit.blocks));
            list.push(Planned::new(session, view, audit, plan)?);
        }
        identities.sort();
        let hash = (!list.is_empty()).then(|| format!("{:032x}", hash(&identities.join("\n"))));
        Ok(Audits { list, hash: hash.unwrap_or_default() })
    }

    pub fn scans(&self) -> impl Iterator<Item = &Scan> {
        self.list.iter().flat_map(|audit| &audit.scans)
    }
}

impl Planned {
    fn new(
        session: &Session,
        view: &Materialized,
        audit: &Audit,
        plan: LogicalPlan,
    ) -> Result<Self, Diagnostic> {
        let (plan, mut scans) = mapping::identify_scans(plan).map_err(|it| audit.site.error(it))?;
        let time = view
            .time
            .map(|time| time_column(session, view, time.interval, audit, &plan))
            .transpose()?;
        match audit.rule {
            AuditRule::Named(_) => mapping::map_scans(session, &plan, time.ok_or(""), &mut scans),
            _ => scans
                .iter_mut()
                .filter(|it| it.input == view.name)
                .take(1)
                .for_each(|it| it.map = TimeMap::IDENTITY),
        }
        if matches!(audit.rule, AuditRule::Check(..)) && scans.len() > 1 {
            return Err(audit
                .site
                .error("a `check` reads one row")
                .help("for a subquery, write CREATE AUDIT"));
        }
        let min_rows = if let AuditRule::MinRows(least) = audit.rule { Some(least) } else { None };
        let unique =
            if let AuditRule::Unique(columns) = &audit.rule { Some(columns.clone()) } else { None };
        let offence = matches!(audit.rule, AuditRule::Check(..))
            .then(|| sieve::Offence::of(session, &plan))
            .flatten();
        Ok(Planned {
            name: audit.name.clone(),
            blocks: audit.blocks,
            plan,
            min_rows,
            unique,
            offence,
            scans,
            time,
        })
    }
}

fn time_column(
    session: &Session,
    view: &Materialized,
    interval: Bucket,
    audit: &Audit,
    plan: &LogicalPlan,
) -> Result<usize, Diagnostic> {
    let name = view.spec.time.as_deref().unwrap_or_default();
    let by_name =
        plan.schema().fields().iter().position(|it| it.name() == name && mapping::holds_time(it));
    let Some(column) = by_name.or_else(|| mapping::best_time_column(session, plan)) else {
        return Err(audit
            .site
            .error(format!("the audit `{}` does not say which interval a row is about", audit.name))
            .help(format!("select `{name}`, the time of `{}`", view.name)));
    };
    let bucket =
        Lineage(session).bucket(plan, column).filter(|_| matches!(audit.rule, AuditRule::Named(_)));
    match bucket.filter(|it| {
        it.nominal_width() > interval.nominal_width()
            && Some(*it) != view.time.and_then(|it| it.bucket)
    }) {
        Some(bucket) => Err(audit
            .site
            .error(format!(
                "the audit `{}` goes by {bucket}, but `{}` is published by {interval}",
                audit.name, view.name
            ))
            .help("put it on a view of that interval")),
        None => Ok(column),
    }
}

fn all_rows(
    session: &Session,
    catalog: &Catalog,
    view: &Materialized,
) -> Result<LogicalPlan, Diagnostic> {
    let Name { schema, name } = &view.name;
    let sql = SourceFile::new("audit", format!("SELECT * FROM \"{schema}\".\"{name}\""));
    session.plan(catalog, penstock_query::parse(&sql)?.remove(0), &Site::of_text("audit", ""))
}

/// The values of `columns` that more than one row of an interval has, with the time and the count.
fn duplicates(
    session: &Session,
    rows: LogicalPlan,
    view: &Materialized,
    columns: &[String],
    site: &Site,
) -> Result<LogicalPlan, Diagnostic> {
    const COUNT: &str = "count(*) of these";
    let names = || view.spec.schema.fields().iter().map(|field| field.name());
    if let Some(unknown) = columns.iter().find(|it| view.spec.schema.index_of(it).is_err()) {
        return Err(site
            .error(format!("unknown column `{unknown}` in `{}`", view.name))
            .suggest(unknown, names()));
    }
    let call =
        |name, argument| session.aggregate(name).expect("a stock function").call(vec![argument]);
    let mut keys: Vec<Expr> = names().filter(|it| columns.contains(it)).map(ident).collect();
    let (mut shown, mut calls) = (keys.clone(), vec![call("count", lit(1)).alias(COUNT)]);
    if let Some((name, time)) =
        view.spec.time.as_ref().filter(|it| !columns.contains(it)).zip(view.time)
    {
        let kind = view.spec.schema.field_with_name(name).map_err(Diagnostic::new)?.data_type();
        keys.push(interval_start(kind, time.interval).call(vec![ident(name)]));
        calls.push(call("min", ident(name)).alias(name));
        shown.insert(0, ident(name));
    }
    let plan = || {
        let counted = LogicalPlanBuilder::from(rows).aggregate(keys, calls)?;
        counted
            .filter(ident(COUNT).gt(lit(1i64)))?
            .project(shown.into_iter().chain([ident(COUNT).alias("_rows")]))?
            .build()
    };
    plan().map_err(|error| site.error(penstock_query::message(&error)))
}

fn interval_start(kind: &DataType, interval: Bucket) -> datafusion::logical_expr::ScalarUDF {
    let starts = move |arguments: &[ColumnarValue]| -> Result<ColumnarValue> {
        let times = instants(&ColumnarValue::values_to_arrays(arguments)?[0], interval.zone);
        let starts = Int64Array::from_iter_values(times.iter().map(|time| interval.floor(*time)));
        Ok(ColumnarValue::Array(Arc::new(starts)))
    };
    create_udf(
        "interval_start",
        vec![kind.clone()],
        DataType::Int64,
        Volatility::Immutable,
        Arc::new(starts),
    )
}
