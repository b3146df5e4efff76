//! Runs the cases in `tests/slt`. Besides SQL, a record may hold one of these commands:
//!
//! | Command | Does |
//! |---|---|
//! | `PROJECT`, then definitions | Starts a new project |
//! | `DEFINE`, then definitions | Replaces the definitions |
//! | `WRITE path`, `APPEND path`, then lines | Writes lines. `<41>` is a byte, a final `<EOF>` drops the newline |
//! | `MOVE a b`, `COPY a b`, `GZIP a b`, `ZSTD a b`, `LINK a b`, `DELETE a` | Changes files; compressing keeps `a` |
//! | `TOUCH path time`, `CLOCK time` | Sets a file's time, or the clock |
//! | `RUN` | Runs; as a query, gives what each view restated |
//! | `LOAD table path… [--append\|--replace]` | Loads; as a query, gives accepted, rejected and skipped |
//! | `INIT path` | Infers a table; as a query, gives its definition |
//! | `PLAN`, `STATUS` | Gives each view's costs and what would expire, or each relation's state |
//! | `SERVE`, `KILL` | Opens the project as a server does, for all that follows; drops it unflushed |
//! | `SEND table [key \| source position]`, then lines | Gives accepted, rejected and duplicate |
//! | `HEARTBEAT table sender time [catching-up\|ended]`, `SENDERS` | Says how current a sender is; gives the first table's senders |
//! | `TICK` | Does a server's background work once; gives what `RUN` gives |
//! | `BACKFILL view from to [--ignore-audits\|--dry-run]` | Backfills and runs; `*` is no bound. A dry run gives its steps |
//! | `ROLLBACK view [--undo]`, `DROP name` | Rolls back, or drops what is no longer defined, and runs |
//! | `REPLAY table [from to]` | Replays, or with times reparses; gives accepted and rejected |
//! | `CHANGES`, `NOTES` | Gives what `plan` would change; or the audits, late events and drift in `status` |
//! | `AWAITED relation time`, `TEST` | Gives what `wait` waits for; runs the cases in `tests/` |
//! | `JUMP time`, `TRUST` | Sets the clock with no time passing; runs with `--trust-clock` |

mod changes;
mod senders;

use std::fs;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use penstock_engine::{Access, Engine, Identity, LoadSource, Reach, RunReport, Span, Time};
use penstock_project::OnChange;
use sqllogictest::{DB, DBOutput, DefaultColumnType, Runner};

use crate::project::{Project, gzip, instant, iso, rows, send, succeeded, tick};

struct Script(Project, Option<Arc<Engine>>);

#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
struct Failure(anyhow::Error);

impl DB for Script {
    type Error = Failure;
    type ColumnType = DefaultColumnType;

    fn run(&mut self, record: &str) -> Result<DBOutput<DefaultColumnType>, Failure> {
        let rows =
            self.execute(record).map_err(Failure)?.into_iter().map(|row| vec![row]).collect();
        Ok(DBOutput::Rows { types: Vec::new(), rows })
    }
}

impl Script {
    fn execute(&mut self, record: &str) -> Result<Vec<String>> {
        let (command, body) = record.split_once('\n').unwrap_or((record, ""));
        let project = &self.0;
        let read = |name| fs::read(project.path(name));
        match command.split(' ').collect::<Vec<_>>()[..] {
            ["PROJECT"] => (self.1, self.0) = (None, Project::new(body)),
            ["DEFINE"] => project.write("project.sql", body),
            ["WRITE", name] => project.write(name, bytes(body)),
            ["APPEND", name] => project.append(name, bytes(body)),
            ["MOVE", from, to] => fs::rename(project.path(from), project.path(to))?,
            ["COPY", from, to] => project.write(to, read(from)?),
            ["GZIP", from, to] => project.append(to, gzip(&read(from)?)),
            ["ZSTD", from, to] => project.append(to, zstd::encode_all(&*read(from)?, 1)?),
            ["DELETE", name] if project.path(name).is_dir() => {
                fs::remove_dir_all(project.path(name))?
            }
            ["DELETE", name] => fs::remove_file(project.path(name))?,
            ["LINK", target, name] => std::os::unix::fs::symlink(target, project.path(name))?,
            ["TOUCH", name, time] => project.set_modified(name, instant(time)),
            ["CLOCK", time] => project.clock.set(instant(time)),
            ["JUMP", time] => project.clock.jump(instant(time)),
            ["SERVE"] => self.1 = Some(project.open(Access::Serve)?.into()),
            ["KILL"] => self.1 = None,
            ["SEND", table, ref identity @ ..] => return self.send(table, identity, body),
            ["HEARTBEAT", table, sender, through, ref flags @ ..] => {
                senders::heartbeat(&*self.engine(Access::Serve)?, table, sender, through, flags)
            }
            ["SENDERS"] => return senders::report(&*self.engine(Access::Serve)?),
            ["TICK"] => return restated(tick(&*self.engine(Access::Serve)?)?),
            [command @ ("RUN" | "TRUST")] => {
                let engine = self.engine(Access::Write)?;
                (command == "TRUST").then(|| engine.trust_clock());
                return restated(engine.run(&())?);
            }
            ["LOAD", table, ref rest @ ..] => return self.load(table, rest),
            ["INIT", name] => {
                let started =
                    penstock_engine::init(&project.path(""), &[project.path(name)], &project.host)?;
                let text = String::from_utf8(read(&started[0].file)?)?;
                return Ok(text
                    .lines()
                    .take_while(|line| !line.is_empty())
                    .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
                    .collect());
            }
            ["BACKFILL" | "ROLLBACK" | "DROP" | "REPLAY", ..] => {
                return changes::change(&*self.engine(Access::Write)?, command);
            }
            ["CHANGES" | "NOTES" | "AWAITED", ..] => {
                return changes::report(&*self.engine(Access::Read)?, command);
            }
            ["TEST"] => return changes::cases(project),
            ["PLAN"] => return self.plan(),
            ["STATUS"] => return self.status(),
            _ => return rows(&*self.engine(Access::Read)?, record),
        }
        Ok(Vec::new())
    }

    fn engine(&self, access: Access) -> Result<Arc<Engine>> {
        self.1.clone().map_or_else(|| self.0.open(access).map(Arc::new), Ok)
    }

    fn send(&self, table: &str, identity: &[&str], body: &str) -> Result<Vec<String>> {
        let identity = match *identity {
            [] => Identity::None,
            [key] => Identity::Key(key.into()),
            [source, offset, ..] => {
                Identity::Position { source: source.into(), offset: offset.parse()? }
            }
        };
        let engine = self.engine(Access::Serve)?;
        // This thread is inside the runner's executor.
        let sending = || send(&engine, table, bytes(body), identity);
        let receipt = std::thread::scope(|scope| scope.spawn(sending).join().unwrap())?;
        Ok(vec![format!("{} {} {}", receipt.accepted, receipt.rejected, receipt.duplicate)])
    }

    fn load(&self, table: &str, arguments: &[&str]) -> Result<Vec<String>> {
        let (on_change, names) = match arguments {
            [names @ .., "--append"] => (Some(OnChange::Append), names),
            [names @ .., "--replace"] => (Some(OnChange::Replace), names),
            names => (None, names),
        };
        let sources = names.iter().map(|name| LoadSource::File(self.0.path(name))).collect();
        let report = self.engine(Access::Write)?.load(table, sources, on_change, &())?;
        Ok(vec![format!("{} {} {}", report.accepted, report.rejected, report.skipped.len())])
    }

    fn plan(&self) -> Result<Vec<String>> {
        let mut lines = Vec::new();
        let plan = self.0.open(Access::Read)?.plan()?;
        for view in plan.views {
            let costs = view.inputs.into_iter().map(|cost| match cost.reach {
                Reach::Intervals { at_most } => format!("{} {at_most}", cost.input),
                Reach::EarlierIntervals => format!("{} earlier", cost.input),
                Reach::LaterIntervals => format!("{} later", cost.input),
                Reach::FromTheChangeOn => format!("{} from the change on", cost.input),
                Reach::Nothing => format!("{} nothing", cost.input),
                Reach::Everything { because } => format!("{} all ({because})", cost.input),
            });
            let every = view.every.unwrap_or("whole".into());
            lines.push(format!("{} [{every}] {}", view.name, costs.collect::<Vec<_>>().join(", ")));
        }
        lines.extend(
            plan.expiring
                .iter()
                .map(|(name, it)| format!("{name} loses {} before {}", it.rows, time(it.before))),
        );
        Ok(lines)
    }

    fn status(&self) -> Result<Vec<String>> {
        let line = |it: penstock_engine::RelationStatus| {
            let open = it.open.map(|open| {
                format!("open {} until {}", spans(&[open.span]), time(open.first_closes_at))
            });
            let failed = (!it.failed.is_empty()).then(|| spans(&it.failed));
            let parts = [
                Some(it.name),
                it.rows.map(|rows| rows.to_string()),
                it.complete_through.map(time),
                it.held_back_by,
                failed,
                open,
                it.frozen_before.map(|it| format!("frozen before {}", time(it))),
                it.expired_before.map(|it| format!("expired before {}", time(it))),
            ];
            parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
        };
        let status = self.engine(Access::Read)?.status()?;
        Ok(status.relations.into_iter().map(line).chain(status.notes).collect())
    }
}

fn restated(report: RunReport) -> Result<Vec<String>> {
    let line = |view: penstock_engine::ViewRun| match (view.was_rebuilt, view.was_restored) {
        (true, _) => Some(format!("{} rebuilt", view.name)),
        (_, true) => Some(format!("{} restored {}", view.name, spans(&view.restated))),
        _ => {
            (!view.restated.is_empty()).then(|| format!("{} {}", view.name, spans(&view.restated)))
        }
    };
    Ok(succeeded(report)?.views.into_iter().filter_map(line).collect())
}

fn time(time: Time) -> String {
    if penstock_timeline::is_finite(time.0) { iso(time.0).replace(":00Z", "Z") } else { "*".into() }
}

fn spans(spans: &[Span]) -> String {
    spans
        .iter()
        .map(|span| format!("{}..{}", time(span.from), time(span.to)))
        .collect::<Vec<_>>()
        .join(" ")
}

fn bytes(body: &str) -> Vec<u8> {
    let text = body.strip_suffix("<EOF>").map_or(format!("{body}\n"), String::from);
    let (mut rest, mut bytes) = (text.as_bytes(), Vec::new());
    while let [first, after @ ..] = rest {
        let escaped = match rest {
            [b'<', _, _, b'>', ..] => {
                u8::from_str_radix(&String::from_utf8_lossy(&rest[1..3]), 16).ok()
            }
            _ => None,
        };
        bytes.push(escaped.unwrap_or(*first));
        rest = if escaped.is_some() { &rest[4..] } else { after };
    }
    bytes
}

#[test]
fn every_case_passes() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/slt");
    let only = std::env::var("SLT").unwrap_or_default();
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let paths: Vec<_> =
        paths.filter(|path| path.file_name().unwrap().to_string_lossy().contains(&only)).collect();
    assert!(!paths.is_empty());
    let run = |path| {
        let mut runner = Runner::new(|| async { Ok(Script(Project::new(""), None)) });
        let records = sqllogictest::parse_file(path).unwrap();
        let failures = records.into_iter().filter_map(|record| runner.run(record).err());
        failures.map(|error| error.display(false).to_string()).collect::<Vec<_>>()
    };
    let failures: Vec<String> = std::thread::scope(|scope| {
        let running: Vec<_> = paths.iter().map(|path| scope.spawn(move || run(path))).collect();
        running.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
