//! Lakes written in each stored format still open, whole, and go on from where they were. A lake
//! under `tests/lakes` is never written again: a new format gets a new one.

use std::fs;
use std::path::{Path, PathBuf};

use crate::project::Project;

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
}

#[test]
fn a_newer_format_is_refused() {
    let project = copy_of("format-1");
    let ledgers = project.path("lake/public/daily/_penstock").read_dir().unwrap();
    for path in ledgers.map(|entry| entry.unwrap().path()).collect::<Vec<PathBuf>>() {
        fs::write(
            &path,
            fs::read_to_string(&path).unwrap().replace("\"format\":1", "\"format\":3"),
        )
        .unwrap();
    }
    assert!(project.run().err().unwrap().to_string().contains("format 3 is from a newer release"));
}
