//! Group commit, and what recovery makes of a log that is torn, damaged, lost, or another lake's.

use std::fs;
use std::path::PathBuf;

use futures::executor::block_on;
use futures::future::join_all;
use penstock_engine::{Access, Identity, Request};

use crate::project::{Project, send};

const ALL: &str = "SELECT n FROM events ORDER BY n";

/// Three acknowledged requests of a server that was killed, and the segment that has them.
fn killed() -> (Project, PathBuf) {
    let project = Project::new("CREATE TABLE events (n BIGINT)");
    let engine = project.open(Access::Serve).unwrap();
    for number in 1..=3 {
        send(&engine, "events", format!("{{\"n\":{number}}}"), Identity::None).unwrap();
    }
    let files = walkdir::WalkDir::new(project.path(".penstock"))
        .into_iter()
        .map(|it| it.unwrap().into_path());
    let segment = files.into_iter().find(|path| path.extension().is_some_and(|it| it == "log"));
    (project, segment.unwrap())
}

#[test]
fn only_a_torn_last_record_is_dropped_quietly() {
    let (project, segment) = killed();
    let whole = fs::read(&segment).unwrap();
    let last_record = 16 + (whole.len() - 16) / 3 * 2;
    for at in (0..whole.len()).step_by(61).chain([last_record - 1, last_record]) {
        let mut flipped = whole.clone();
        flipped[at] ^= 0x10;
        fs::write(&segment, flipped).unwrap();
        match project.open(Access::Write) {
            Ok(_) => assert!(at >= last_record, "damage at byte {at} went unnoticed"),
            Err(error) => assert!(
                at < last_record && error.to_string().contains("is damaged"),
                "{at}: {error}"
            ),
        }
    }
    fs::write(&segment, &whole[..whole.len() - 1]).unwrap();
    send(&project.open(Access::Serve).unwrap(), "events", "{\"n\":4}", Identity::None).unwrap();
    assert_eq!(project.rows(ALL), ["1", "2", "4"]);

    fs::remove_file(&segment).unwrap();
    assert!(project.run().err().unwrap().to_string().contains("1 is in no segment"));
}

#[test]
fn a_newer_log_is_refused() {
    let (project, segment) = killed();
    let mut content = fs::read(&segment).unwrap();
    content[12] += 1;
    fs::write(&segment, content).unwrap();
    assert!(
        project
            .run()
            .err()
            .unwrap()
            .to_string()
            .contains("format 4, which is from a newer release")
    );
}

#[test]
fn two_state_folders_keep_their_own_positions() {
    let (project, _) = killed();
    fs::rename(project.path(".penstock"), project.path(".first")).unwrap();
    let engine = project.open(Access::Serve).unwrap();
    for number in 4..=8 {
        send(&engine, "events", format!("{{\"n\":{number}}}"), Identity::None).unwrap();
    }
    engine.flush_all().unwrap();
    drop(engine);
    fs::remove_dir_all(project.path(".penstock")).unwrap();
    fs::rename(project.path(".first"), project.path(".penstock")).unwrap();
    project.run().unwrap();
    assert_eq!(project.rows("SELECT count(*), sum(n) FROM events"), ["8 36"]);
}

#[test]
fn a_log_is_not_recovered_into_a_copy_of_its_lake() {
    let (project, _) = killed();
    fs::rename(project.path("lake"), project.path("copy")).unwrap();
    project.write("penstock.toml", "lake = 'copy'");
    project.run().unwrap();
    assert_eq!(project.rows(ALL), [""; 0]);
    let notes = project.open(Access::Read).unwrap().status().unwrap().notes;
    assert!(notes[0].contains("events has unflushed events under another `lake` path"));

    fs::rename(project.path("copy"), project.path("lake")).unwrap();
    project.write("penstock.toml", "lake = './lake/'");
    assert_eq!(project.rows(ALL), ["1", "2", "3"]);
}

/// They queue up behind one another, so they share groups: new, repeated, rejected and cut off.
#[test]
fn single_events_that_arrive_together_keep_their_own_outcomes() {
    let project = Project::new("CREATE TABLE events (n BIGINT CHECK (n % 100 <> 99))");
    let engine = project.open(Access::Serve).unwrap();
    let body = |n: u64| if n % 100 == 98 { "{\"n\":".into() } else { format!("{{\"n\":{n}}}") };
    for wave in 0..20 {
        let numbers = (0..25).map(|it| wave * 25 + it).flat_map(|n| [n, n]);
        let request = |n: u64| Request {
            body: body(n).into(),
            format: None,
            identity: Identity::Key(n.to_string()),
            record_start: None,
        };
        let receipts =
            block_on(join_all(numbers.clone().map(|n| engine.ingest("events", request(n)))));
        for ((at, n), receipt) in numbers.enumerate().zip(receipts) {
            let receipt = receipt.unwrap();
            let expected = [at % 2 == 0 && n % 100 < 98, at % 2 == 0 && n % 100 >= 98, at % 2 == 1];
            assert_eq!(
                [receipt.accepted, receipt.rejected, receipt.duplicate],
                expected.map(u64::from),
                "{n}"
            );
            assert!(receipt.rejects.iter().all(|it| it.line == 1));
        }
    }
    let total: u64 = (0..500).filter(|n| n % 100 < 98).sum();
    assert_eq!(project.rows("SELECT count(*), sum(n) FROM events"), [format!("490 {total}")]);
}
