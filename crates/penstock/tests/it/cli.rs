//! The program as a user calls it: arguments, streams and exit codes.

use std::io::Write;
use std::process::Stdio;

use penstock_engine::Access;
use serde_json::{Value, json};

use crate::project::{Project, iso};

struct Outcome {
    code: i32,
    stdout: String,
    stderr: String,
}

fn call(project: &Project, arguments: &[&str], stdin: &str) -> Outcome {
    let mut command = project.command(arguments);
    let mut child = command
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    child.stdin.take().unwrap().write_all(stdin.as_bytes()).unwrap();
    let output = child.wait_with_output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    Outcome { code: output.status.code().unwrap(), stdout, stderr }
}

fn succeed(project: &Project, arguments: &[&str]) -> Outcome {
    let outcome = call(project, arguments, "");
    assert_eq!(outcome.code, 0, "{}", outcome.stderr);
    outcome
}

fn csv(project: &Project, sql: &str) -> String {
    succeed(project, &["sql", sql, "--format", "csv"]).stdout
}

#[test]
fn from_a_log_to_a_report() {
    let project = Project::empty();
    let line = |hour, status| {
        format!(
            "192.0.2.1 - - [01/Mar/2024:{hour}:30:00 +0000] \"GET / HTTP/1.1\" {status} 5 \"-\" \"curl\"\n"
        )
    };
    project.write(
        "access.log",
        [line(10, 200), line(10, 200), line(10, 404)[..50].to_owned() + "\n", line(11, 404)]
            .concat(),
    );
    succeed(&project, &["init", "access.log"]);
    let plan: Value =
        serde_json::from_str(&succeed(&project, &["plan", "--format", "json"]).stdout).unwrap();
    assert_eq!(plan["tables"][0]["files"], json!(["access.log"]));
    assert_eq!(
        plan["views"][0]["inputs"],
        json!([{"input": "access", "restates": "intervals", "at_most": 1}])
    );
    assert!(!project.path("lake").exists());

    let run = succeed(&project, &["run"]);
    assert!(
        run.stdout.is_empty() && run.stderr.contains("access.log:3: the line does not match"),
        "{}",
        run.stderr
    );
    let report = "\
        hour                  status  events\n\
        --------------------  ------  ------\n\
        2024-03-01T10:00:00Z     200       2\n\
        2024-03-01T11:00:00Z     404       1\n";
    assert_eq!(
        succeed(&project, &["sql", "SELECT * FROM access_hourly ORDER BY 1"]).stdout,
        report
    );
    let status: Value =
        serde_json::from_str(&succeed(&project, &["status", "--format", "json"]).stdout).unwrap();
    assert_eq!([&status["relations"][0]["rows"], &status["relations"][0]["rejected"]], [3, 1]);
    assert_eq!(succeed(&project, &["run"]).stderr, "Everything is up to date.\n");
}

#[test]
fn the_demo_prints_a_report_and_overwrites_nothing() {
    let project = Project::empty();
    let arguments = ["demo", "--once", "--rows", "300", "--start", "2024-03-01T00:00:00Z"];
    let report = succeed(&project, &arguments).stdout;
    let auctions =
        std::fs::read_to_string(project.path("penstock-demo/data/auctions.jsonl")).unwrap();
    let line = report.lines().find(|line| line.starts_with("US")).unwrap();
    assert_eq!(
        line.split_whitespace().nth(1).unwrap(),
        auctions.matches(r#""country":"US""#).count().to_string()
    );
    assert_eq!(succeed(&project, &arguments).stdout, report);
    assert_eq!(call(&project, &["demo", "--rows", "5"], "").code, 1);
}

#[test]
fn open_intervals_are_named_by_run_status_and_sql() {
    let project = Project::new(
        "CREATE TABLE events (ts TIMESTAMP) WITH (time = 'ts', files = '*.jsonl');
         CREATE MATERIALIZED VIEW daily AS SELECT date_trunc('day', ts) AS day, count(*) AS n FROM events GROUP BY 1;",
    );
    let tomorrow = chrono::Utc::now() + chrono::Days::new(1);
    project.write("a.jsonl", format!("{{\"ts\":\"{}\"}}\n", iso(tomorrow.timestamp_micros())));
    let closing = format!("closes at {} 00:01", (tomorrow + chrono::Days::new(1)).date_naive());
    assert!(succeed(&project, &["run"]).stderr.contains(&closing));
    assert!(succeed(&project, &["status"]).stdout.contains(&closing));
    assert!(succeed(&project, &["sql", "SELECT * FROM daily"]).stderr.contains(&closing));
}

#[test]
fn standard_input_loads_once() {
    let project = Project::new("CREATE TABLE ads.events (n BIGINT);");
    let load = |extra: &[&str], input| {
        call(&project, &[&["load", "ads.events", "-"], extra].concat(), input).stderr
    };
    assert!(load(&[], "{\"n\":1}\n").contains("loaded 1 row"));
    assert!(load(&[], "{\"n\":1}\n").contains("stdin: skipped, its content is already loaded"));
    assert!(load(&["--append"], "{\"n\":1}\n").contains("loaded 1 row"));
    assert!(load(&[], "n\n5\n").contains("loaded 1 row"));
    assert_eq!(csv(&project, "SELECT sum(n) AS n FROM ads.events"), "n\n7\n");
    assert!(project.path("lake/ads/events/_delta_log").is_dir());
}

#[test]
fn files_are_queried_without_a_project_in_every_format() {
    let project = Project::empty();
    project
        .write("a.jsonl", "{\"s\":\"\",\"o\":{\"x\":[1]}}\nbad\n{\"s\":\"a,\\\"b\\\"\\u001b\"}\n");
    let query = "SELECT * FROM 'a.jsonl'";
    assert_eq!(csv(&project, query), "s,o\n\"\",\"{\"\"x\"\":[1]}\"\n\"a,\"\"b\"\"\u{1b}\",\n");
    let lines = succeed(&project, &["sql", query, "--format", "jsonl"]);
    assert_eq!(
        lines.stdout,
        "{\"s\":\"\",\"o\":{\"x\":[1]}}\n{\"s\":\"a,\\\"b\\\"\\u001b\",\"o\":null}\n"
    );
    assert!(
        lines.stderr.contains("left out 1 record") && lines.stderr.contains("a.jsonl:2"),
        "{}",
        lines.stderr
    );
    assert!(!succeed(&project, &["sql", query]).stdout.contains('\u{1b}'));

    project.write(
        "b.parquet",
        project.command(&["sql", query, "--format", "parquet"]).output().unwrap().stdout,
    );
    assert_eq!(csv(&project, "SELECT * FROM 'b.parquet'"), csv(&project, query));
    assert_eq!(
        call(&project, &["sql", "--format", "csv"], "SELECT 1 AS a; SELECT 2 AS b;").stdout,
        "a\n1\nb\n2\n"
    );
}

#[test]
fn text_does_not_become_a_spreadsheet_formula() {
    let (project, query) =
        (Project::empty(), "SELECT '=1+1' AS a, '@SUM(A1)' AS b, '-5' AS c, -5 AS d");
    assert_eq!(csv(&project, query), "a,b,c,d\n'=1+1,'@SUM(A1),-5,-5\n");
    assert_eq!(
        succeed(&project, &["sql", query, "--format", "csv", "--verbatim"]).stdout,
        "a,b,c,d\n=1+1,@SUM(A1),-5,-5\n"
    );
}

#[test]
fn a_mistake_shows_its_place_and_a_suggestion() {
    let project = Project::new("CREATE TABLE auctions (country TEXT);");
    project.write(
        "reports/views.sql",
        "CREATE VIEW v AS\n\nSELECT contry, count(*)\nFROM auctions GROUP BY 1;",
    );
    project.write("tests/ignored.sql", "not SQL");
    let expected = "\
error: unknown column `contry` in `auctions`
 --> reports/views.sql:3:8
  |
3 | SELECT contry, count(*)
  |        ^^^^^^ did you mean `country`?
";
    let outcome = call(&project, &["plan"], "");
    assert_eq!((outcome.code, outcome.stderr.as_str()), (1, expected));
    assert_eq!(call(&project, &["load"], "").code, 2);
}

#[test]
fn an_environment_overrides_the_settings() {
    let project = Project::new("CREATE TABLE events (n BIGINT);");
    project.write("penstock.toml", "timezone = 'Asia/Tokyo'\n[env.prod]\nlake = '${LAKES}/prod'\n");
    assert!(call(&project, &["run", "--env", "prod"], "").stderr.contains("LAKES is not set"));
    assert!(call(&project, &["run", "--env", "prd"], "").stderr.contains("did you mean `prod`?"));
    let status = project
        .command(&["run", "--env", "prod"])
        .env("LAKES", project.path("lakes"))
        .output()
        .unwrap()
        .status;
    assert!(
        status.success()
            && project.path("lakes/prod/public/events").is_dir()
            && !project.path("lake").exists()
    );
    assert_eq!(
        csv(&project, "SELECT TIMESTAMP '2024-03-01T00:00:00Z' AS t"),
        "t\n2024-03-01T09:00:00+09:00\n"
    );
}

#[test]
fn one_process_writes_while_others_read() {
    let project = Project::new("CREATE TABLE events (n BIGINT);");
    let writer = project.open(Access::Write).unwrap();
    let refused = call(&project, &["run"], "");
    assert!(refused.code == 1 && refused.stderr.contains("another penstock process is writing"));
    assert_eq!(csv(&project, "SELECT count(*) AS n FROM events"), "n\n0\n");
    drop(writer);
    succeed(&project, &["run"]);
}

#[test]
fn an_endless_chain_of_operators_is_refused() {
    let project = Project::new("");
    for (terms, why) in [(2000, "over 1000 operators deep"), (400_000, "over 10000 words")] {
        let outcome = call(&project, &["sql"], &format!("SELECT 1{}", "+1".repeat(terms)));
        assert!(outcome.code == 1 && outcome.stderr.contains(why), "{}", outcome.stderr);
    }
}
