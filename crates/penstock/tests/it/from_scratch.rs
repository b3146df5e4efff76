//! Random views, arrival orders, late events and time zones. After every run, each closed interval
//! equals the view's SELECT from scratch.

use penstock_engine::{Access, Reach};
use penstock_timeline::{DAY, HOUR};
use rand::prelude::*;

use crate::project::iso;
use crate::random_views::{RandomProject, random_events, seeds, sorted};

fn check_seed(seed: u64) {
    let random = &mut StdRng::seed_from_u64(seed);
    let RandomProject { project, views, start, context } = RandomProject::new(random, seed);
    let engine = project.open(Access::Write).unwrap_or_else(|error| panic!("{context}\n{error}"));
    let plan = engine.plan().unwrap();
    let mut costs = plan.views.iter().flat_map(|view| &view.inputs);
    let is_all_mapped =
        costs.all(|cost| matches!(cost.reach, Reach::Intervals { .. } | Reach::LaterIntervals));

    let mut now = start;
    for step in 0..6 {
        let (previous, is_last, is_late) = (now, step == 5, random.random_bool(0.6));
        now += random.random_range(HOUR..DAY);
        for table in ["a", "b"] {
            let events =
                random_events(random, if is_late { start } else { previous }, now, is_late);
            project.append(&format!("data/{table}{}.jsonl", random.random_range(0..2)), events);
        }
        if random.random_bool(0.3) {
            project.write("data/d.csv", format!("k,v\n{},{step}\n", random.random_range(0..3)));
        }
        project.clock.set(if is_last { now + 900 * DAY } else { now });
        for view in engine.run(&()).unwrap().views {
            assert_eq!(view.error, None, "{} at step {step}, {context}", view.name);
            let closed_early = is_all_mapped && !is_late && !view.restated.is_empty();
            assert!(
                !closed_early,
                "{} restated for events that were on time, step {step}, {context}",
                view.name
            );
        }
        let status = engine.status().unwrap();
        for (name, sql, _) in views.iter().filter(|(.., is_materialized)| *is_materialized) {
            let relation = status.relations.iter().find(|relation| relation.name == *name).unwrap();
            assert_eq!(relation.held_back_by, None, "{name} at step {step}, {context}");
            let closed = match relation.complete_through.filter(|_| !is_last) {
                Some(time) => format!("t IS NULL OR t < '{}'", iso(time.0)),
                None => "true".into(),
            };
            let columns = "CAST(t AS TIMESTAMP), k, v";
            let expected =
                sorted(&engine, &format!("SELECT {columns} FROM ({sql}) WHERE {closed}"));
            let published = sorted(&engine, &format!("SELECT {columns} FROM {name}"));
            assert_eq!(published, expected, "{name} at step {step}, {context}");
        }
    }
}

#[test]
fn even_seeds() {
    seeds().filter(|seed| seed % 2 == 0).for_each(check_seed);
}

#[test]
fn odd_seeds() {
    seeds().filter(|seed| seed % 2 == 1).for_each(check_seed);
}
