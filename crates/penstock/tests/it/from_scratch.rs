//! Random views, arrival orders, late events and time zones; and on rough seeds, changed
//! definitions, rollbacks, failing audits, backfills, replays and crashes. After every run, each
//! interval that is not said to be held back equals the view's SELECT from scratch.

use std::sync::Arc;

use penstock_engine::{Access, Engine, Reach, RelationStatus};
use penstock_timeline::{DAY, END, HOUR, Instant, Range, is_finite};
use rand::prelude::*;

use crate::faults::{Fault, Steps};
use crate::project::{iso, rows};
use crate::random_views::{RandomProject, RandomView, random_events, seeds, sorted};

const STEPS: usize = 6;

/// Returns how many events went to the table `a`.
fn add_events(random: &mut StdRng, world: &RandomProject, range: Range, is_late: bool) -> usize {
    let counts = ["a", "b"].map(|table| {
        let events = random_events(
            random,
            if is_late { world.start } else { range.start },
            range.end,
            is_late,
        );
        world.project.append(&format!("data/{table}{}.jsonl", random.random_range(0..2)), &events);
        events.lines().count()
    });
    if random.random_bool(0.3) {
        world
            .project
            .write("data/d.csv", format!("k,v\n{},{}\n", random.random_range(0..3), range.end % 9));
    }
    counts[0]
}

/// As a condition on `t`.
fn within(range: Range) -> String {
    let bound = |instant: Instant, operator| {
        is_finite(instant).then(|| format!("t {operator} '{}'", iso(instant)))
    };
    let bounds = [bound(range.start, ">="), bound(range.end, "<"), Some("t IS NOT NULL".into())];
    bounds.into_iter().flatten().collect::<Vec<_>>().join(" AND ")
}

fn assert_equals_its_query(
    engine: &Engine,
    view: &RandomView,
    [in_query, in_view]: [&str; 2],
    context: &str,
) {
    let (RandomView { name, sql, .. }, columns) = (view, "CAST(t AS TIMESTAMP), k, v");
    let expected = sorted(engine, &format!("SELECT {columns} FROM ({sql}) WHERE {in_query}"));
    let published = sorted(engine, &format!("SELECT {columns} FROM {name} WHERE {in_view}"));
    assert_eq!(published, expected, "{name} {context}");
    let forbidden = view.forbidden.map(|it| format!(" {it}"));
    assert!(
        !published.iter().any(|row| forbidden.as_ref().is_some_and(|it| row.ends_with(it))),
        "{name} {context}"
    );
}

/// With `is_all_closed`, the clock is past all that the view waits for.
fn check_view(
    engine: &Engine,
    view: &RandomView,
    status: &RelationStatus,
    is_all_closed: bool,
    context: &str,
) {
    if status.held_back_by.is_none() {
        let closed = status.complete_through.filter(|_| !is_all_closed);
        let closed =
            closed.map_or("true".into(), |time| format!("t IS NULL OR t < '{}'", iso(time.0)));
        return assert_equals_its_query(engine, view, [&closed, "true"], context);
    }
    let current = engine
        .outstanding(&view.name, END, None)
        .unwrap()
        .ranges
        .union(&Range::NULL.into())
        .complement();
    for condition in current.iter().map(within) {
        assert_equals_its_query(engine, view, [&condition, &condition], context);
    }
    // Where an input is held back too, the failure may be from before that.
    let is_cause = !status.held_back_by.as_ref().unwrap().contains("held back");
    for range in
        status.audits.iter().flat_map(|it| &it.ranges).map(|it| it.range()).filter(|_| is_cause)
    {
        let or_null = if range.contains(Range::NULL.start) { "OR t IS NULL" } else { "" };
        let (sql, within, forbidden) = (&view.sql, within(range), view.forbidden.unwrap());
        let offenders = sorted(
            engine,
            &format!("SELECT k FROM ({sql}) WHERE v = {forbidden} AND ({within} {or_null})"),
        );
        assert!(
            !offenders.is_empty(),
            "{} fails its audit for no row in {within}, {context}",
            view.name
        );
    }
}

fn check_views(engine: &Engine, world: &RandomProject, step: usize) {
    let (status, context) =
        (engine.status().unwrap(), format!("at step {step}, {}", world.context));
    let has_audits = world.views.iter().any(|view| view.forbidden.is_some());
    for view in world.views.iter().filter(|view| view.is_materialized) {
        let status = status.relations.iter().find(|it| it.name == view.name).unwrap();
        assert!(
            has_audits || status.held_back_by.is_none(),
            "{}: {:?} {context}",
            view.name,
            status.held_back_by
        );
        check_view(engine, view, status, step == STEPS - 1, &context);
    }
}

fn run(engine: &Engine, world: &RandomProject) -> bool {
    let views =
        engine.run(&()).unwrap_or_else(|error| panic!("{error:#}\n{}", world.context)).views;
    views.iter().for_each(|view| assert_eq!(view.error, None, "{} {}", view.name, world.context));
    views.iter().any(|view| !view.restated.is_empty())
}

fn open(world: &RandomProject) -> Engine {
    world.project.open(Access::Write).unwrap_or_else(|error| panic!("{}\n{error}", world.context))
}

fn check_calm_seed(seed: u64) {
    let random = &mut StdRng::seed_from_u64(seed);
    let world = RandomProject::new(random, seed);
    let (engine, mut now) = (open(&world), world.start);
    let mut costs = engine.plan().unwrap().views.into_iter().flat_map(|view| view.inputs);
    let is_all_mapped =
        costs.all(|cost| matches!(cost.reach, Reach::Intervals { .. } | Reach::LaterIntervals));
    for step in 0..STEPS {
        let (previous, is_late) = (now, random.random_bool(0.6));
        now += random.random_range(HOUR..DAY);
        add_events(random, &world, Range::new(previous, now), is_late);
        world.project.clock.set(if step == STEPS - 1 { now + 900 * DAY } else { now });
        engine.trust_clock();
        let closed_early = run(&engine, &world) && is_all_mapped && !is_late;
        assert!(
            !closed_early,
            "a restatement for events that were on time, step {step}, {}",
            world.context
        );
        check_views(&engine, &world, step);
    }
}

/// Changes one definition, audit or rule. A new query may be deployed, and then be taken back.
fn change_something(random: &mut StdRng, world: &mut RandomProject) {
    let nth = random.random_range(0..world.views.len());
    let before = world.views[nth].clone();
    match random.random_range(0..5) {
        0 => world.is_picky = !world.is_picky,
        1 | 2 if before.is_materialized => {
            world.views[nth].forbidden = Some(random.random_range(0..4))
        }
        _ => {
            world.views[nth] = RandomView {
                is_materialized: before.is_materialized,
                ..RandomView::new(random, nth)
            }
        }
    }
    world.define();
    if random.random_bool(0.3) {
        let engine = open(world);
        run(&engine, world);
        // After any other change, a rollback would undo an earlier query and hold the view.
        let is_new_query = world.views[nth].sql != before.sql;
        if random.random_bool(0.5) && is_new_query && engine.rollback(&before.name).is_ok() {
            run(&engine, world);
        }
        world.views[nth] = before;
        world.define();
    }
}

fn check_rough_seed(seed: u64) {
    let random = &mut StdRng::seed_from_u64(seed);
    let mut world = RandomProject::new(random, seed);
    let (mut now, mut sent) = (world.start, 0);
    world.is_picky = true;
    for step in 0..STEPS {
        let (previous, is_last) = (now, step == STEPS - 1);
        now += random.random_range(HOUR..DAY);
        sent += add_events(random, &world, Range::new(previous, now), true);
        world.project.clock.set(if is_last { now + 900 * DAY } else { now });
        if is_last {
            world.is_picky = false;
            world.views.iter_mut().for_each(|view| view.forbidden = None);
            world.define();
        } else {
            change_something(random, &mut world);
        }
        let (backfilled, from) =
            (format!("v{}", random.random_range(0..9)), random.random_range(world.start..now));
        let work = |engine: &Engine| {
            engine.trust_clock();
            // Some of these names are no materialized view's.
            let _ = engine.start_backfill(&backfilled, Range::new(from, now), false);
            engine.run(&())?;
            engine.replay("a", None, &())
        };
        let fault = *[Fault::Crash, Fault::Crash, Fault::Unanswered].choose(random).unwrap();
        let (sound, steps) =
            (world.project.host.clone(), Steps::failing(random.random_range(0..50), fault));
        world.project.host.storage = Arc::new(move |inner| steps.over(inner));
        let doomed = open(&world);
        let _ = work(&doomed).and_then(|_| doomed.run(&()));
        drop(doomed);
        world.project.host = sound;

        let engine = open(&world);
        work(&engine).unwrap_or_else(|error| panic!("{error:#}\n{}", world.context));
        run(&engine, &world);
        check_views(&engine, &world, step);
        let count = |table| {
            rows(&engine, &format!("SELECT count(*) FROM {table}")).unwrap()[0]
                .parse::<usize>()
                .unwrap()
        };
        assert_eq!(count("a") + count("a_rejected"), sent, "step {step}, {}", world.context);
        assert!(world.is_picky || count("a_rejected") == 0, "step {step}, {}", world.context);
    }
}

#[test]
fn calm_seeds() {
    seeds().for_each(check_calm_seed);
}

#[test]
fn rough_seeds() {
    seeds().step_by(2).for_each(check_rough_seed);
}
