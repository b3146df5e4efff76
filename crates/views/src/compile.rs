//! From a view's definition to its plan, schema, interval and time maps.

pub(crate) mod identity;
pub(crate) mod mapping;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::sqlparser::ast::Statement;
use penstock_project::{Diagnostic, Member, Name, Site, View};
use penstock_query::{Catalog, Session, stored_type};
use penstock_store::{Snapshot, TableSpec, type_name};
use penstock_timeline::{Bucket, Instant, TimeMap, Zone};

use crate::analysis::Lineage;
use crate::audit::Audits;
use crate::rollup::Rollup;
use crate::script::Step;
use crate::{Materialized, Scan, ViewTime};
use identity::{Expansion, PlainViews};

/// Plans `views`, which are in dependency order, and adds each to `catalog` with the schema that
/// its definition gives. No stored view is read.
pub fn compile(
    session: &Session,
    views: &[View],
    catalog: &mut Catalog,
) -> Result<Vec<Materialized>, Diagnostic> {
    let (mut plain, mut positions) = (PlainViews::new(), HashMap::new());
    let mut compiled: Vec<Materialized> = Vec::new();
    let read: HashSet<Name> =
        views.iter().filter(|it| !it.is_history()).flat_map(View::inputs).collect();
    for view in views.iter().filter(|it| !it.is_history() || read.contains(&it.name)) {
        let plan = session.plan(catalog, Statement::Query(view.query.clone()), &view.site)?;
        let expansion = Expansion::of(session, &view.query, &view.site, &plain);
        if !view.materialized {
            catalog
                .add_view(view.name.clone(), plan, view.query.to_string())
                .map_err(|it| view.site.error(it))?;
            // A history follows from its table, so its text is no part of a definition.
            plain.extend((!view.is_history()).then_some((&view.name, expansion)));
            continue;
        }
        let mut made = materialize(session, view, plan, expansion)?;
        made.origins =
            origins(&made.scans, |name| positions.get(name).map(|at: &usize| &compiled[*at]));
        let Name { schema, name } = &view.name;
        let empty = Arc::new(Snapshot::unborn(&session.lake, schema, name, made.spec.clone()));
        let bucket = made.time.and_then(|time| time.bucket);
        catalog.add_materialized_view(view.name.clone(), empty.into(), &made.spec.schema, bucket);
        made.audits = Audits::compile(session, catalog, &plain, &made, &view.audits)?;
        positions.insert(&view.name, compiled.len());
        compiled.push(made);
    }
    Ok(compiled)
}

fn materialize(
    session: &Session,
    view: &View,
    plan: LogicalPlan,
    expansion: Expansion,
) -> Result<Materialized, Diagnostic> {
    if let Some((what, site)) = &expansion.volatile_part {
        return Err(site
            .error(format!("the materialized view `{}` cannot use {what}", view.name))
            .help("its result changes from run to run, so stored rows would not equal the query; use it in a plain view on top"));
    }
    let zone = session.lake.zone;
    let selected = Arc::new(stored_schema(view, &plan, zone)?);
    let step =
        view.script.as_ref().map(|it| Step::new(it, &selected, zone, &view.site)).transpose()?;
    let schema = step.as_ref().map_or(selected.clone(), |step| step.gives.clone());
    let (plan, mut scans) =
        mapping::identify_scans(plan).map_err(|error| view.site.error(error))?;
    let column = match time_column(session, view, &plan)? {
        Some(at) if schema.fields()[..].contains(&selected.fields()[at]) => Ok(at),
        Some(_) => Err("`columns` lacks the time column of the SELECT, by that name and type"),
        None => Err("the view has no time column that follows an input's time"),
    };
    mapping::map_scans(session, &plan, column, &mut scans);
    let time = column.ok().map(|column| view_time(session, view, &plan, column)).transpose()?;
    if time.is_none() {
        refuse_options_of_time(view)?;
    }
    // Without this, a change to any column counts.
    let _ = mapping::find_reads(session, &plan, &mut scans);
    ignore_changes(view, time.is_some(), &mut scans)?;
    view.must_be_incremental.as_ref().map(|site| require_maps(view, &scans, site)).transpose()?;
    let named_time = time.map(|time| (selected.field(time.column).name().as_str(), time));
    let rebuild_from = view.rebuild_from.as_ref().zip(time);
    let rebuild_from =
        rebuild_from.map(|(given, time)| boundary(given, time.interval)).transpose()?;
    Ok(Materialized {
        name: view.name.clone(),
        definition: expansion.definition(view, &schema, named_time, rebuild_from, zone),
        spec: TableSpec {
            description: view.comment.clone(),
            ..TableSpec::new(schema, named_time.map(|(name, _)| name))
        },
        rollup: (step.is_none() && view.ignore_changes.is_none())
            .then(|| Rollup::of(session, &plan, time))
            .flatten(),
        time,
        scans,
        retention: view.retention.clone(),
        rebuild_from,
        final_after: view.final_after.as_ref().map(|(period, _)| *period),
        site: view.site.clone(),
        plan,
        audits: Audits::default(),
        step,
        origins: Vec::new(),
    })
}

fn refuse_options_of_time(view: &View) -> Result<(), Diagnostic> {
    let options = [
        view.time.as_ref().map(|(_, site)| ("time", site)),
        view.every.as_ref().map(|(_, site)| ("every", site)),
        view.retention.as_ref().map(|it| ("retention", &it.site)),
        view.rebuild_from.as_ref().map(|(_, site)| ("rebuild_from", site)),
        view.final_after.as_ref().map(|(_, site)| ("final_after", site)),
    ];
    options.into_iter().flatten().next().map_or(Ok(()), |(name, site)| {
        Err(site.error(format!("`{name}` needs a time column")).help(match view.script {
            Some(_) => "select a timestamp, and list it in `columns` under the same name",
            None => "select a timestamp, or name one with `time`",
        }))
    })
}

fn ignore_changes(view: &View, has_time: bool, scans: &mut [Scan]) -> Result<(), Diagnostic> {
    let Some((names, site)) = &view.ignore_changes else { return Ok(()) };
    let invalid = |why: String| site.error(format!("invalid `ignore_changes`: {why}"));
    for name in names {
        let is_it = |scan: &Scan| match scan.is_history {
            true => name.history_source() == scan.input,
            false => *name == scan.input,
        };
        if !scans.iter().any(is_it) {
            let known = scans.iter().map(|it| it.input.to_string());
            return Err(invalid(format!("`{}` does not read `{name}`", view.name))
                .suggest(&name.to_string(), known));
        }
        if scans.iter().any(|it| is_it(it) && it.map.is_bounded()) {
            return Err(invalid(format!("the view's time comes from `{name}`"))
                .help("to stop restating old intervals, set `final_after`"));
        }
        scans.iter_mut().filter(|it| is_it(it)).for_each(|it| it.is_ignored = true);
    }
    match has_time && scans.iter().any(|it| it.map.is_bounded()) {
        true => Ok(()),
        false => Err(invalid("the view has no intervals that could stay as they are".into())),
    }
}

/// An input without a time, such as a table of names, has no part to be limited to.
fn require_maps(view: &View, scans: &[Scan], site: &Site) -> Result<(), Diagnostic> {
    let has_any = scans.iter().any(|scan| scan.map.is_bounded());
    let falls_back =
        |scan: &&Scan| !scan.is_mapped() && !scan.is_ignored && (scan.time.is_some() || !has_any);
    let Some(scan) = scans.iter().find(falls_back) else { return Ok(()) };
    let why = scan.cause.as_deref().unwrap_or("its time is bounded on one side only");
    Err(site
        .error(format!(
            "`{}` cannot be refreshed incrementally from `{}`: {why}",
            view.name, scan.input
        ))
        .help("bound that input's time from the view's, or leave out `refresh`"))
}

fn boundary((text, site): &(String, Site), interval: Bucket) -> Result<Instant, Diagnostic> {
    let invalid = |why| site.error(format!("invalid `rebuild_from`: {why}"));
    let time = penstock_decode::parse_time(text, interval.zone).map_err(invalid)?;
    match interval.around(time) {
        around if around.start == time => Ok(time),
        around => Err(invalid(format!(
            "it is inside the interval {}",
            interval.zone.format_range(around)
        ))
        .help("name the start of an interval")),
    }
}

/// Each table once, by the first way that leads to it.
fn origins<'a>(
    scans: &[Scan],
    view: impl Fn(&Name) -> Option<&'a Materialized>,
) -> Vec<(Name, TimeMap)> {
    let mut found: Vec<(Name, TimeMap)> = Vec::new();
    for scan in scans.iter().filter(|it| !it.is_history) {
        let own = [(scan.input.clone(), TimeMap::IDENTITY)];
        for (name, map) in view(&scan.input).map_or(&own[..], |view| &view.origins) {
            let map = scan.map.through(map);
            if map.latest.is_some() && found.iter().all(|(known, _)| known != name) {
                found.push((name.clone(), map));
            }
        }
    }
    found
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

/// The column that the `time` option names, or else the best.
fn time_column(
    session: &Session,
    view: &View,
    plan: &LogicalPlan,
) -> Result<Option<usize>, Diagnostic> {
    let fields = plan.schema().fields();
    let Some((name, site)) = &view.time else {
        return Ok(mapping::best_time_column(session, plan));
    };
    match fields.iter().position(|field| field.name().eq_ignore_ascii_case(name)) {
        Some(at) if mapping::holds_time(&fields[at]) => Ok(Some(at)),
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
