//! Lakes written in each stored format still open, whole, and go on from where they were. A lake
//! under `tests/lakes` is never written again: a new format gets a new one.

use std::fs;
use std::path::{Path, PathBuf};

use penstock_engine::{Access, Identity};
use penstock_project::Name;

use crate::project::{Project, instant, send};

fn copy_of(lake: &str) -> Project {
    let (project, root) =
        (Project::empty(), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/lakes").join(lake));
    for entry in walkdir::WalkDir::new(&root)
        .into_iter()
        .map(Result::unwrap)
        .filter(|it| it.file_type().is_file())
    {
        project.write(
            entry.path().strip_prefix(&root).unwrap().to_str().unwrap(),
            fs::read(entry.path()).unwrap(),
        );
    }
    project
}

#[test]
fn format_1_opens_and_continues() {
    let project = copy_of("format-1");
    let state = || {
        let queries = [
            "SELECT name, n FROM daily ORDER BY day",
            "SELECT raw FROM events_rejected",
            "SELECT * FROM names",
        ];
        queries.map(|sql| project.rows(sql).join(","))
    };
    assert_eq!(state(), ["one 1,two 2", "bad", "1 one,2 two"]);

    let report = project.run().unwrap();
    assert!(report.tables.iter().all(|table| table.load.as_ref().unwrap().files == 0));
    assert!(!report.views[0].was_rebuilt && report.views[0].restated.is_empty());

    project.append("events.jsonl", "\n{\"ts\":\"2024-03-02T11:00:00Z\",\"k\":2,\"n\":40}\n");
    assert_eq!(project.run().unwrap().views[0].rows, 1);
    assert_eq!(state(), ["one 1,two 42", "bad", "1 one,2 two"]);

    project.write("names.csv", "k,name\n0,zero\n1,uno\n2,two\n");
    project.run().unwrap();
    assert_eq!(state(), ["uno 1,two 42", "bad", "0 zero,1 uno,2 two"]);
    assert_eq!(
        project.rows("SELECT name FROM names_history WHERE k = 1 AND valid_to IS NULL"),
        ["uno"]
    );
}

#[test]
fn a_newer_format_is_refused() {
    let project = copy_of("format-1");
    let ledgers = project.path("lake/public/daily/_penstock").read_dir().unwrap();
    for path in ledgers.map(|entry| entry.unwrap().path()).collect::<Vec<PathBuf>>() {
        fs::write(
            &path,
            fs::read_to_string(&path).unwrap().replace("\"format\":1", "\"format\":6"),
        )
        .unwrap();
    }
    assert!(project.run().err().unwrap().to_string().contains("format 6 is from a newer release"));
}

/// With a checkpoint in place of its early commits, expired rows, and a log that is not flushed.
#[test]
fn format_2_opens_and_continues() {
    let project = copy_of("format-2");
    let days = |view: &str| project.rows(&format!("SELECT n FROM {view} ORDER BY day")).join(",");
    assert_eq!([days("daily"), days("daily_live")], ["7,100,53", "7,100,53,1000,5000"]);
    assert_eq!(project.rows("SELECT raw FROM events_rejected"), ["bad"]);

    let engine = project.open(Access::Serve).unwrap();
    let resend = |body: &str, identity| send(&engine, "events", body, identity).unwrap().duplicate;
    let event = r#"{"ts":"2024-03-02T10:00:00Z","n":1}"#;
    assert_eq!(resend(event, Identity::Key("1".into())), 1);
    assert_eq!(resend(event, Identity::Position { source: "host".into(), offset: 0 }), 1);
    let unflushed = "{\"ts\":\"2024-03-03T10:00:00Z\",\"n\":1000}\nbad";
    assert_eq!(resend(unflushed, Identity::Key("unflushed".into())), 2);
    let report = engine.run(&()).unwrap();
    assert!(report.tables[0].load.as_ref().unwrap().files == 0 && !report.views[0].was_rebuilt);
    assert_eq!(days("daily"), "7,100,53,1000,5000");
    assert_eq!(project.rows("SELECT count(*) FROM system.runs WHERE kind = 'expiry'"), ["1"]);
}

/// With a previous definition, kept intervals, a failing audit, two schemas and a CSV reject.
#[test]
fn format_3_opens_and_continues() {
    let project = copy_of("format-3");
    let days = || project.rows("SELECT n FROM daily ORDER BY day").join(",");
    assert_eq!(days(), "1,20");
    let columns =
        "SELECT column_name FROM system.schema_versions WHERE position = 2 ORDER BY version";
    assert_eq!(project.rows(columns), ["count", "n"]);
    let status = project.open(Access::Read).unwrap().status().unwrap().relations;
    assert_eq!((&*status[0].drift[0].field, status[0].drift[0].count), ("plan", 3));
    assert!(status[1].audits[0].samples[0].contains("-40") && status[1].kept_before.is_some());

    let definitions = fs::read_to_string(project.path("project.sql")).unwrap();
    project.write("project.sql", definitions.replace("n < 100", "n < 1000"));
    let engine = project.open(Access::Write).unwrap();
    assert_eq!(engine.replay("events", None, &()).unwrap().accepted, 1);
    assert!(!engine.run(&()).unwrap().views[0].was_rebuilt);
    assert_eq!(days(), "1,5020");
    engine.rollback("daily").unwrap();
    assert_eq!(days(), "1,2");
}

/// With a truncate, a deleted key, a copy's position, and a change of key that is not flushed.
#[test]
fn format_5_opens_and_continues() {
    let project = copy_of("format-5");
    let feed = || project.rows("SELECT id, doc FROM feed ORDER BY id").join(",");
    assert_eq!([feed(), project.rows("SELECT * FROM copy").join(",")], ["1 one,4 three", "1 11"]);

    let engine = project.open(Access::Serve).unwrap();
    for (id, lsn) in [(9, 1), (2, 4), (3, 6), (5, 8)] {
        let after = serde_json::json!({"id": id, "at": "2024-03-01T10:00:00Z", "doc": "sent"});
        let event =
            serde_json::json!({"op": "c", "after": after, "source": {"name": "db", "lsn": lsn}});
        send(&engine, "feed", event.to_string(), Identity::None).unwrap();
    }
    engine.flush_all().unwrap();
    engine.refresh_due().unwrap();
    assert_eq!(
        [feed(), project.rows("SELECT n FROM daily").join(",")],
        ["1 one,4 three,5 sent", "3"]
    );
}

/// From before it had a column for the team.
#[test]
fn a_short_history_of_queries_gains_its_columns() {
    let project = copy_of("short-queries");
    project.clock.jump(instant("2027-01-08T16:00:00Z"));
    project.run().unwrap();
    assert_eq!(project.rows("SELECT sql, team IS NULL FROM system.queries"), ["SELECT 7 true"]);
    assert_eq!(project.rows("SELECT n FROM asked_live"), ["1"]);
}

#[test]
fn tokens_in_format_1_still_hold() {
    let project = copy_of("tokens-1");
    let engine = project.open(Access::Serve).unwrap();
    let credential =
        engine.identify("pst_cf8b282f32db9b844e2b3eacb8b9d964889a66fb80b361c6").unwrap();
    let (rights, events) = (engine.rights(&credential).unwrap(), Name::parse("events"));
    assert!(rights.reads_all_of(&events) && !rights.writes(&events));
}
