//! What a table remembers of files and partitions.

use penstock_engine::{Access, Engine, Identity, Parcel, Request};
use penstock_timeline::{Clock, DAY};
use penstock_wire::{Generation, Heartbeat, Message, MessageWriter, Messages, Partition};

use crate::project::{Project, rows, send_parcels};

const TABLE: &str = "CREATE TABLE events (n BIGINT, at BIGINT WITH (metadata = 'offset'));";

pub fn file(state: u32, id: u64, first_line: u32) -> Parcel {
    let (agent, file) = ("host".into(), "app.log".into());
    let generation = Generation { agent, file, state, id, lines: vec![first_line] };
    let identity = Identity::File { generation, offset: 0, repeated: 0 };
    Parcel::Events(Request { body: "{\"n\":1}\n".into(), identity, ..Request::default() })
}

pub fn messages(offsets: std::ops::Range<i64>, present: &[i64], lost: u64) -> Parcel {
    let mut body = MessageWriter::default();
    for &offset in present {
        body.push(&Message { offset, value: b"{\"n\":1}", ..Message::default() });
    }
    let partition = Partition { topic: "t".into(), topic_id: "a".into(), number: 0, rewinds: 0 };
    Parcel::Messages(Messages { partition, offsets, lost, body: body.take() })
}

pub fn duplicates(engine: &Engine, parcels: Vec<Parcel>) -> u64 {
    send_parcels(engine, "events", parcels).into_iter().map(|it| it.unwrap().duplicate).sum()
}

fn ledger_bytes(project: &Project) -> u64 {
    let ledgers =
        project.path("lake/public/events/_penstock").read_dir().unwrap().map(Result::unwrap);
    let ledgers = ledgers.filter(|it| it.path().extension().unwrap() == "json");
    ledgers.max_by_key(|it| it.file_name()).unwrap().metadata().unwrap().len()
}

#[test]
fn files_that_are_gone_are_forgotten_first_and_in_time() {
    let project = Project::new(TABLE);
    let engine = project.open(Access::Serve).unwrap();
    let quiet = || vec![file(1, 0, 0), messages(0..1, &[0], 0)];
    duplicates(&engine, quiet());
    engine.flush_all().unwrap();
    let at_first = ledger_bytes(&project);

    let mut sizes = Vec::new();
    for round in 0..3 {
        project.clock.set(project.clock.now() + 1);
        let ids = 5001 * round + 1..5001 * (round + 1) + 1;
        duplicates(&engine, ids.clone().map(|id| file(1, id, id as u32)).collect());
        let gone = ids.map(|id| Generation::name(id as u32, 1, id)).collect();
        let heartbeat =
            Heartbeat { sender: "host".into(), gone, has_ended: true, ..Heartbeat::default() };
        duplicates(&engine, vec![Parcel::Heartbeat(heartbeat)]);
        engine.flush_all().unwrap();
        sizes.push(ledger_bytes(&project));
    }
    assert!(sizes[2] < sizes[1] * 101 / 100, "{sizes:?}");
    assert_eq!(duplicates(&engine, quiet()), 2);

    project.clock.set(project.clock.now() + 8 * DAY);
    duplicates(&engine, vec![messages(1..2, &[1], 0)]);
    engine.flush_all().unwrap();
    assert!(ledger_bytes(&project) < at_first + 1000);
    assert_eq!(duplicates(&engine, quiet()), 2);
}

#[test]
fn gaps_are_no_alarm_and_lost_offsets_are() {
    let project = Project::new(TABLE);
    let engine = project.open(Access::Serve).unwrap();
    let warnings =
        || engine.flush_all().and_then(|()| engine.status()).unwrap().relations.remove(0).warnings;
    assert_eq!(
        duplicates(&engine, vec![messages(4..10, &[4, 9], 0), messages(0..5, &[0, 4], 0)]),
        1
    );
    assert_eq!(rows(&engine, "SELECT at FROM events ORDER BY at").unwrap(), ["0", "4", "9"]);
    assert_eq!(warnings(), [""; 0]);

    assert_eq!(
        duplicates(&engine, vec![messages(10..31, &[30], 20), messages(10..31, &[30], 20)]),
        1
    );
    assert_eq!(warnings(), ["20 offsets of t/0 were deleted before they were read"]);
}
