//! From a view's definition to its plan, schema, interval and time maps.

use std::collections::HashMap;
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema, TimeUnit};
use datafusion::common::tree_node::Transformed;
use datafusion::datasource::provider_as_source;
use datafusion::logical_expr::{LogicalPlan, TableScan};
use datafusion::sql::sqlparser::ast::{ObjectName, Spanned, Statement};
use penstock_project::{
    Diagnostic, Member, Name, Retention, Site, View, normalize, relations_read,
};
use penstock_query::{Catalog, Session, StoredTable, stored_type};
use penstock_store::{Snapshot, TableSpec, type_name};
use penstock_timeline::{Bucket, Range, RangeSet, TimeMap, Zone};
use twox_hash::XxHash3_128;

use crate::analysis::{self, Lineage, scan_id};

pub struct Materialized {
    pub name: Name,
    pub spec: TableSpec,
    /// Changes exactly when the view must be rebuilt.
    pub definition: String,
    /// A view without time is one interval.
    pub time: Option<ViewTime>,
    pub scans: Vec<Scan>,
    pub retention: Option<Retention>,
    pub site: Site,
    pub(crate) plan: LogicalPlan,
}

#[derive(Clone, Copy)]
pub struct ViewTime {
    pub column: usize,
    pub interval: Bucket,
    /// The buckets of the SELECT itself, if it has any.
    pub bucket: Option<Bucket>,
}

/// One place where the view reads a table or another materialized view.
pub struct Scan {
    pub input: Name,
    pub map: TimeMap,
    /// Why the map is unknown.
    pub cause: Option<String>,
    pub(crate) id: usize,
}

impl Materialized {
    /// No input has a time map, so any change recomputes all of it.
    pub fn is_whole(&self) -> bool {
        self.scans.iter().all(|scan| scan.map.is_unknown())
    }

    /// The intervals that need input which has `expired`.
    pub fn frozen(&self, expired: impl Fn(&Name) -> RangeSet) -> RangeSet {
        // A view that needs all earlier input cannot stand over a retention, so it is newer than
        // that expiry, and is of the rows that are left.
        let scans = self.scans.iter().filter(|scan| scan.map.earliest.is_some());
        scans
            .fold(RangeSet::default(), |all, it| all.union(&self.affected(it, &expired(&it.input))))
    }

    /// The intervals that a change in `ranges` of a scan's input can alter.
    pub fn affected(&self, scan: &Scan, ranges: &RangeSet) -> RangeSet {
        ranges.map(|range| {
            self.time.map_or(Range::ALL, |time| time.interval.round_out(scan.map.affects(range)))
        })
    }
}

/// Plans `views`, which are in dependency order, and adds each to `catalog` with the schema that
/// its definition gives. No stored view is read.
pub fn compile(
    session: &Session,
    views: &[View],
    catalog: &mut Catalog,
) -> Result<Vec<Materialized>, Diagnostic> {
    let mut plain: HashMap<&Name, Expansion> = HashMap::new();
    let mut compiled = Vec::new();
    for view in views {
        let plan = session.plan(catalog, Statement::Query(view.query.clone()), &view.site)?;
        let expansion = Expansion::of(session, view, &plain);
        if view.materialized {
            let view = materialize(session, view, plan, expansion)?;
            let bucket = view.time.and_then(|time| time.bucket);
            let empty = Snapshot::unborn(
                &session.lake,
                &view.name.schema,
                &view.name.name,
                view.spec.clone(),
            );
            catalog.add_materialized_view(
                view.name.clone(),
                Arc::new(empty).into(),
                &view.spec.schema,
                bucket,
            );
            compiled.push(view);
        } else {
            catalog
                .add_view(view.name.clone(), plan, view.query.to_string())
                .map_err(|it| view.site.error(it))?;
            plain.insert(&view.name, expansion);
        }
    }
    Ok(compiled)
}

/// What a query amounts to with the plain views under it written out.
#[derive(Clone)]
struct Expansion {
    /// Of the syntax, not the plan: comments, layout and library upgrades do not change it.
    hash: u128,
    volatile_part: Option<(String, Site)>,
}

impl Expansion {
    fn of(session: &Session, view: &View, plain: &HashMap<&Name, Expansion>) -> Self {
        let names = relations_read(&view.query);
        let beneath: Vec<&Expansion> =
            names.iter().filter_map(|name| plain.get(&Name::from_sql(name)?)).collect();
        let own_call = session.volatile_call(&view.query);
        let own_call =
            own_call.map(|name| (format!("{}()", normalize(&name)), view.site.narrow(name.span)));
        let is_moving = |name: &&ObjectName| {
            Name::from_sql(name)
                .is_some_and(|it| it.schema == "information_schema" || it != it.without_live())
        };
        let moving = names
            .iter()
            .find(is_moving)
            .map(|name| (name.to_string(), view.site.narrow(name.span())));
        let hashes: Vec<u128> = beneath.iter().map(|expansion| expansion.hash).collect();
        Expansion {
            hash: XxHash3_128::oneshot(format!("{} {hashes:?}", view.query).as_bytes()),
            volatile_part: own_call
                .or(moving)
                .or_else(|| beneath.iter().find_map(|it| it.volatile_part.clone())),
        }
    }
}

fn materialize(
    session: &Session,
    view: &View,
    plan: LogicalPlan,
    expansion: Expansion,
) -> Result<Materialized, Diagnostic> {
    if let Some((what, site)) = expansion.volatile_part {
        return Err(site
            .error(format!("the materialized view `{}` cannot use {what}", view.name))
            .help("its result changes from run to run, so stored rows would not equal the query; use it in a plain view on top"));
    }
    let zone = session.lake.zone;
    let schema = Arc::new(stored_schema(view, &plan, zone)?);
    let (plan, inputs) = give_scans_identity(plan).map_err(|error| view.site.error(error))?;
    let column = time_column(session, view, &plan)?;
    let mut maps = column.map(|column| analysis::time_maps(session, &plan, column));
    let scan = |(id, input)| {
        let outcome = match &mut maps {
            Some(maps) => {
                maps.remove(&id).unwrap_or_else(|| Err("it is read in a subquery".into()))
            }
            None => Err("the view has no time column that follows an input's time".into()),
        };
        Scan { input, map: outcome.clone().unwrap_or(TimeMap::UNKNOWN), cause: outcome.err(), id }
    };
    let time = match (column, &view.every) {
        (Some(column), _) => Some(view_time(session, view, &plan, column)?),
        (None, Some((_, site))) => {
            return Err(site
                .error("`every` needs a time column")
                .help("select a timestamp, or name one with `time`"));
        }
        (None, None) => None,
    };
    if let Some(retention) = view.retention.as_ref().filter(|_| time.is_none()) {
        return Err(retention
            .site
            .error("`retention` needs a time column")
            .help("select a timestamp, or name one with `time`"));
    }
    let time_name = column.map(|column| schema.field(column).name().as_str());
    let columns: Vec<String> = schema
        .fields()
        .iter()
        .map(|it| format!("{} {}", it.name(), type_name(it.data_type())))
        .collect();
    let interval = time.map(|time| time.interval.to_string()).unwrap_or_default();
    let identity = format!(
        "{} {zone} {} {interval} {}",
        expansion.hash,
        time_name.unwrap_or_default(),
        columns.join(", ")
    );
    Ok(Materialized {
        name: view.name.clone(),
        spec: TableSpec {
            description: view.comment.clone(),
            ..TableSpec::new(schema.clone(), time_name)
        },
        definition: format!("{:032x}", XxHash3_128::oneshot(identity.as_bytes())),
        time,
        scans: inputs.into_iter().map(scan).collect(),
        retention: view.retention.clone(),
        site: view.site.clone(),
        plan,
    })
}

fn stored_schema(view: &View, plan: &LogicalPlan, zone: Zone) -> Result<Schema, Diagnostic> {
    let fields = plan.schema().fields();
    if let Some(at) = Member::repeated(fields.iter().map(|field| field.name().as_str())) {
        let message = format!("`{}` has two columns named `{}`", view.name, fields[at].name());
        return Err(view.site.error(message).help("rename one with AS"));
    }
    let store = |field: &Arc<Field>| {
        let (name, given) = (field.name(), field.data_type());
        let (kind, help) = match given {
            DataType::Interval(_) | DataType::Duration(_) => {
                ("an INTERVAL".into(), "store seconds: date_part('epoch', …)")
            }
            other => (type_name(other), "cast it, for example to TEXT"),
        };
        let refusal = || {
            view.site
                .error(format!("the column `{name}` is {kind}, which Delta Lake cannot store"))
                .help(help)
        };
        stored_type(given, zone).map(|stored| Field::new(name, stored, true)).ok_or_else(refusal)
    };
    Ok(Schema::new(fields.iter().map(store).collect::<Result<Vec<_>, _>>()?))
}

/// Gives each scan a source of its own, as one table may be read twice with different maps.
fn give_scans_identity(
    plan: LogicalPlan,
) -> datafusion::common::Result<(LogicalPlan, Vec<(usize, Name)>)> {
    let mut inputs = Vec::new();
    let plan = plan.transform_up_with_subqueries(|node| {
        let LogicalPlan::TableScan(scan) = &node else { return Ok(Transformed::no(node)) };
        let Some(table) = StoredTable::of_scan(scan) else { return Ok(Transformed::no(node)) };
        let name = table.name.clone();
        let source = provider_as_source(Arc::new(table));
        inputs.push((scan_id(&source), name));
        Ok(Transformed::yes(LogicalPlan::TableScan(TableScan { source, ..scan.clone() })))
    })?;
    Ok((plan.data, inputs))
}

/// The column that the `time` option names, or else the first that bounds the most scans.
fn time_column(
    session: &Session,
    view: &View,
    plan: &LogicalPlan,
) -> Result<Option<usize>, Diagnostic> {
    let fields = plan.schema().fields();
    let holds_time = |at: &usize| {
        use TimeUnit::{Microsecond, Nanosecond};
        matches!(
            fields[*at].data_type(),
            DataType::Timestamp(Microsecond | Nanosecond, Some(_)) | DataType::Date32
        )
    };
    let Some((name, site)) = &view.time else {
        let bounded = |at: usize| {
            analysis::time_maps(session, plan, at)
                .values()
                .flatten()
                .filter(|it| it.is_bounded())
                .count()
        };
        let scored = (0..fields.len()).filter(holds_time).map(|at| (bounded(at), at));
        // With no map at all, the first time column still explains to `plan` what is in the way.
        return Ok(scored.min_by_key(|&(bounded, _)| std::cmp::Reverse(bounded)).map(|(_, at)| at));
    };
    match fields.iter().position(|field| field.name().eq_ignore_ascii_case(name)) {
        Some(at) if holds_time(&at) => Ok(Some(at)),
        Some(at) => Err(site
            .error(format!("invalid `time`: `{name}` is {}", type_name(fields[at].data_type())))
            .help("name a column that is a DATE, or is cast to TIMESTAMP")),
        None => Err(site
            .error(format!("unknown column `{name}` in `{}`", view.name))
            .suggest(name, fields.iter().map(|field| field.name()))),
    }
}

fn view_time(
    session: &Session,
    view: &View,
    plan: &LogicalPlan,
    column: usize,
) -> Result<ViewTime, Diagnostic> {
    let zone = session.lake.zone;
    let is_date = *plan.schema().field(column).data_type() == DataType::Date32;
    let bucket = Lineage(session).bucket(plan, column).or(is_date.then(|| Bucket::day(zone)));
    let interval = match &view.every {
        Some((period, site)) => {
            const A_MONDAY: i32 = 4;
            let origin =
                (period.days > 0 && period.days % 7 == 0).then(|| zone.day_start(A_MONDAY));
            Bucket::binning(*period, origin, zone)
                .ok_or_else(|| site.error("invalid `every`: it must be above zero"))?
        }
        None => bucket.unwrap_or(Bucket::hour(zone)),
    };
    Ok(ViewTime { column, interval, bucket })
}
