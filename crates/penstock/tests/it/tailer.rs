//! The agent's tailer against a model: programs write and rotate their logs while the agent looks,
//! sends, loses answers, crashes and loses its state. The table must end up with each line once.

use std::collections::{BTreeMap, VecDeque};
use std::fs;

use penstock_agent::{Input, StateFolder, Tailer};
use penstock_engine::{Access, Engine};
use penstock_timeline::{Instant, MINUTE};
use penstock_wire::bundle;
use rand::prelude::*;

use crate::project::{Project, gzip, rows, send_parcels};
use crate::random_views::seeds;

const TABLE: &str = "CREATE TABLE lines (line TEXT) WITH (pattern = '(?P<line>.*)');";
const BANNER: &str = "# started";
const LOGS: [&str; 2] = ["app.log", "web.log"];

/// What a rotation does after its first step, with the agent running in between.
enum Pending {
    /// The copy is under way.
    Truncate,
    /// The program still writes to the renamed file.
    Reopen,
    /// Half of the compressed file is written.
    Compress(String),
}

#[derive(Default)]
struct Log {
    rotations: usize,
    pending: Option<Pending>,
    /// The rest of a line that is half written.
    unwritten: String,
}

struct World {
    project: Project,
    engine: Engine,
    random: StdRng,
    now: Instant,
    logs: [Log; 2],
    has_banners: bool,
    /// The glob names rotated files too, so a new state finds them.
    names_rotations: bool,
    open_limit: usize,
    tailer: Option<Tailer>,
    /// Bundles that a relay has spooled, and delivers again some time.
    echoes: VecDeque<Vec<u8>>,
    /// A file that holds only the line that all start with can then not be told from a copy.
    are_banners_ambiguous: bool,
    written: BTreeMap<String, usize>,
    steps: Vec<String>,
}

impl World {
    fn new(seed: u64) -> Self {
        let (project, mut random) = (Project::new(TABLE), StdRng::seed_from_u64(seed));
        fs::create_dir(project.path("logs")).unwrap();
        let mut world = World {
            engine: project.open(Access::Serve).unwrap(),
            now: 1000 * MINUTE,
            logs: Default::default(),
            has_banners: random.random(),
            names_rotations: random.random(),
            open_limit: if random.random() { 100 } else { 0 },
            tailer: None,
            echoes: VecDeque::new(),
            are_banners_ambiguous: false,
            written: BTreeMap::new(),
            steps: Vec::new(),
            project,
            random,
        };
        world.tailer().save().unwrap();
        world
    }

    fn tailer(&mut self) -> &mut Tailer {
        self.tailer.get_or_insert_with(|| {
            let glob =
                self.project.path(if self.names_rotations { "logs/*" } else { "logs/*.log" });
            let files = vec![glob.to_str().unwrap().into()];
            let input = Input { table: "lines".into(), files, format: None, record_start: None };
            let folder = StateFolder::open(&self.project.path("state"), Some("host")).unwrap();
            let mut tailer =
                Tailer::open(vec![input], folder, false, self.open_limit, self.now).unwrap();
            tailer.scan(self.now);
            tailer
        })
    }

    fn append(&self, name: &str, bytes: impl AsRef<[u8]>) {
        self.project.append(&format!("logs/{name}"), bytes);
        self.project.set_modified(&format!("logs/{name}"), self.now);
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.project.path("logs").join(name)).unwrap_or_default()
    }

    /// The file that the program has open.
    fn output(&self, at: usize) -> String {
        format!(
            "{}{}",
            LOGS[at],
            if let Some(Pending::Reopen) = self.logs[at].pending { ".1" } else { "" }
        )
    }

    fn write(&mut self, at: usize) {
        let (output, mut text) = (self.output(at), std::mem::take(&mut self.logs[at].unwritten));
        let banner = (self.has_banners && self.read(&output).is_empty()).then(|| BANNER.to_owned());
        let padding = *[0, 0, 0, 700, 40_000].choose(&mut self.random).unwrap();
        let first = self.written.len();
        let lines = (first..first + self.random.random_range(0..4))
            .map(|it| format!("{it}{}", "x".repeat(padding)));
        for line in banner.into_iter().chain(lines) {
            text += &format!("{line}\n");
            *self.written.entry(line).or_default() += 1;
        }
        let last = text.trim_end().rfind('\n').map_or(0, |it| it + 1);
        if text.len() > last + 1 && self.random.random_bool(0.3) {
            self.logs[at].unwritten =
                text.split_off(self.random.random_range(last + 1..text.len()));
        }
        self.steps.push(format!("write {:.40?} to {output}", text.replace('x', "")));
        self.append(&output, text);
    }

    /// A file may end without its last newline.
    fn finish_line(&mut self, at: usize, keeps_newline: bool) {
        let rest = std::mem::take(&mut self.logs[at].unwritten);
        if !rest.is_empty() {
            self.append(&self.output(at), if keeps_newline { &rest } else { rest.trim_end() });
        }
    }

    fn rotate(&mut self, at: usize) {
        let (log, folder, keeps_newline) =
            (LOGS[at], self.project.path("logs"), self.random.random());
        let first = format!("{log}.1");
        if matches!(self.logs[at].pending, Some(Pending::Truncate | Pending::Reopen)) {
            self.finish_line(at, keeps_newline);
        }
        let (step, pending) = match self.logs[at].pending.take() {
            Some(Pending::Truncate) => {
                self.append(&first, &self.read(log)[self.read(&first).len()..]);
                self.are_banners_ambiguous |= self.read(log).trim_ascii_end() == BANNER.as_bytes();
                fs::write(folder.join(log), "").unwrap();
                self.append(log, "");
                ("truncate", None)
            }
            Some(Pending::Reopen) => {
                ("reopen", self.random.random::<bool>().then_some(Pending::Compress(first)))
            }
            Some(Pending::Compress(name)) => {
                let (packed, target) = (gzip(&self.read(&name)), format!("{name}.gz"));
                self.append(&target, &packed[self.read(&target).len()..]);
                fs::remove_file(folder.join(name)).unwrap();
                ("compress", None)
            }
            None if self.read(log).is_empty() => return,
            None => {
                self.logs[at].rotations += 1;
                for (number, ending) in
                    (1..self.logs[at].rotations).rev().flat_map(|it| [(it, ""), (it, ".gz")])
                {
                    let [from, to] =
                        [number, number + 1].map(|it| folder.join(format!("{log}.{it}{ending}")));
                    from.exists().then(|| fs::rename(&from, to).unwrap());
                }
                if self.random.random() {
                    fs::rename(folder.join(log), folder.join(&first)).unwrap();
                    self.append(&first, "");
                    self.random.random_bool(0.5).then(|| self.append(log, ""));
                    ("rename", Some(Pending::Reopen))
                } else {
                    let content = self.read(log);
                    let copied = self.random.random_range(0..=content.len());
                    self.append(&first, &content[..copied]);
                    ("copy", Some(Pending::Truncate))
                }
            }
        };
        if let Some(Pending::Compress(name)) = &pending {
            let packed = gzip(&self.read(name));
            self.append(&format!("{name}.gz"), &packed[..packed.len() / 2]);
        }
        self.logs[at].pending = pending;
        self.steps.push(format!("{step} {log}"));
    }

    /// The program starts its file again, and what that held is gone.
    fn overwrite(&mut self, at: usize) {
        let is_reopening = self.logs.iter().any(|it| matches!(it.pending, Some(Pending::Reopen)));
        if self.logs[at].pending.is_none() && !is_reopening {
            self.finish_line(at, true);
            self.now += MINUTE;
            self.drain();
            self.tailer().save().unwrap();
            fs::write(self.project.path("logs").join(LOGS[at]), "").unwrap();
            self.steps.push(format!("overwrite {}", LOGS[at]));
            // With only the same first line in it, nothing could tell it from the old file.
            let now = self.now;
            self.has_banners.then(|| self.tailer().scan(now));
            self.tailer().save().unwrap();
            self.append(LOGS[at], "");
        }
    }

    fn deliver(&self, packed: &[u8]) {
        let outcomes = send_parcels(&self.engine, "lines", bundle::unpack(packed).unwrap());
        assert!(outcomes.iter().all(Result::is_ok), "{outcomes:?}");
    }

    /// Says whether there was anything.
    fn send(&mut self, is_stored: bool, is_answered: bool) -> bool {
        let now = self.now;
        let parcels = self.tailer().collect(now).unwrap();
        let packed = bundle::pack(&parcels);
        if is_stored {
            self.deliver(&packed);
            self.echoes.extend(self.random.random_bool(0.2).then_some(packed));
        }
        match is_answered {
            true => self.tailer().acknowledge(&[], now),
            false => self.tailer = None,
        }
        !parcels.is_empty()
    }

    fn drain(&mut self) {
        for _ in 0..3 {
            let now = self.now;
            self.tailer().scan(now);
            while self.send(true, true) {}
        }
    }

    fn step(&mut self) {
        self.now += 1000;
        let (at, now, choice) =
            (self.random.random_range(0..LOGS.len()), self.now, self.random.random_range(0..100));
        let step = match choice {
            0..30 => return self.write(at),
            30..50 => return self.rotate(at),
            50..52 => return self.overwrite(at),
            52..68 => (self.tailer().scan(now), "scan").1,
            68..84 => (self.send(true, true), "send").1,
            84..88 => (self.send(choice < 87, false), "crash while sending").1,
            88..91 => (self.tailer.take(), "crash").1,
            91..94 => (self.tailer().save().unwrap(), "save").1,
            94..98 => (self.echoes.pop_front().map(|it| self.deliver(&it)), "echo").1,
            _ if self.names_rotations => {
                (self.tailer, self.are_banners_ambiguous) = (None, true);
                let _ = fs::remove_dir_all(self.project.path("state"));
                "lose the state"
            }
            _ => return,
        };
        self.steps.push(step.into());
    }
}

#[test]
fn every_line_is_stored_once_over_seeds() {
    for seed in seeds() {
        let mut world = World::new(seed);
        (0..120).for_each(|_| world.step());
        for (at, log) in LOGS.iter().enumerate() {
            while world.logs[at].pending.is_some() {
                world.rotate(at);
            }
            world.finish_line(at, true);
            world.append(log, "");
        }
        world.now += MINUTE;
        world.drain();

        let mut missing: BTreeMap<String, i64> = world
            .written
            .iter()
            .map(|(line, count)| (line.replace('x', ""), *count as i64))
            .collect();
        for line in rows(&world.engine, "SELECT line FROM lines").unwrap() {
            let name = if world.written.contains_key(&line) {
                line.replace('x', "")
            } else {
                format!("torn {line:.20}")
            };
            *missing.entry(name).or_default() -= 1;
        }
        missing
            .retain(|line, count| *count != 0 && !(world.are_banners_ambiguous && line == BANNER));
        assert!(
            missing.is_empty(),
            "seed {seed} lacks {missing:?} after\n{}",
            world.steps.join("\n")
        );
    }
}
