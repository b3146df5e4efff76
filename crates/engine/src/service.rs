//! A project that is being served: an engine, its background threads, and the change from one
//! set of definitions to the next.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use penstock_ingest::Progress;
use penstock_project::Project;
use penstock_store::threads::lock;
use tokio::sync::watch;

use crate::evolve::TableChange;
use crate::periodic::Periodic;
use crate::{Access, Engine, Host, RunReport, Status, Stop};

const FLUSH_CHECK: Duration = Duration::from_millis(20);
const PASS_CHECK: Duration = Duration::from_millis(100);
/// So two loads or refreshes can be slow at once, and the rest still be fresh.
const PASS_THREADS: usize = 3;
const SENDERS_CHECK: Duration = Duration::from_secs(1);
const HOUSEKEEPING_EVERY: Duration = Duration::from_secs(5);
const WATCH_EVERY: Duration = Duration::from_millis(250);
/// A long first load or backfill must not keep producers away.
const FIRST_PASS_AWAITED: Duration = Duration::from_secs(10);

type Sources = Vec<(String, String)>;

pub struct Service {
    environment: Option<String>,
    host: Host,
    engine: watch::Sender<Arc<Engine>>,
    /// Held while the definitions change, and by the commands that write. `None` once stopped.
    running: Mutex<Option<Running>>,
    /// Why the files on disk are not what is running.
    broken_edit: Mutex<Option<String>>,
    has_passed: Arc<AtomicBool>,
    started: Instant,
    /// Cancelled when no engine can be opened any more.
    pub failed: Stop,
}

struct Running {
    sources: Sources,
    _jobs: Vec<Periodic>,
}

impl Service {
    /// Recovers the log and applies the definitions.
    pub fn start(project: Project, environment: Option<&str>, host: &Host) -> Result<Arc<Self>> {
        let sources = project.sources.clone();
        let service = Service {
            environment: environment.map(String::from),
            host: host.clone(),
            engine: watch::Sender::new(Engine::new(project, Access::Serve, host, None)?.into()),
            running: Mutex::default(),
            broken_edit: Mutex::default(),
            has_passed: Arc::default(),
            started: Instant::now(),
            failed: Stop::new(),
        };
        *lock(&service.running) = Some(service.start_jobs(sources)?);
        Ok(Arc::new(service))
    }

    fn start_jobs(&self, sources: Sources) -> Result<Running> {
        type Job = Box<dyn Fn(&Engine) -> Result<()> + Send>;
        let every = |period, job: Job| {
            let engine = self.engine();
            Periodic::start(period, move || job(&engine))
        };
        let flush_after = Duration::from_micros(self.engine().settings().flush_after as u64);
        let mut jobs = vec![
            every(HOUSEKEEPING_EVERY, Box::new(|engine| engine.keep_house_due().map(drop)))?,
            every(
                FLUSH_CHECK.min(flush_after),
                Box::new(|it| it.flush_due_among(|it| !it.is_keyed())),
            )?,
            every(
                FLUSH_CHECK.min(flush_after),
                Box::new(|it| it.flush_due_among(|it| it.is_keyed())),
            )?,
            every(PASS_CHECK, Box::new(Engine::backfill_due))?,
        ];
        jobs.push(every(SENDERS_CHECK, Box::new(Engine::review_senders))?);
        for (at, _) in self.engine().topics() {
            jobs.push(every(PASS_CHECK, Box::new(move |engine| engine.follow_topic(at)))?);
        }
        for source in self.engine().databases() {
            jobs.push(every(PASS_CHECK, Box::new(move |engine| engine.follow_database(&source)))?);
        }
        self.engine().start_deliveries()?;
        let was_paused = Arc::new(AtomicBool::new(false));
        for _ in 0..PASS_THREADS {
            let (has_passed, was_paused) = (self.has_passed.clone(), was_paused.clone());
            let pass = move |engine: &Engine| {
                let (pacing, clock) = (&engine.writer()?.pacing, &engine.session.lake.clock);
                if !pacing.begin_pass(clock.elapsed()) {
                    return Ok(());
                }
                let report = engine.refresh_due();
                pacing.end_pass(clock.elapsed());
                let pause = report?.pause;
                if !was_paused.swap(pause.is_some(), Ordering::Relaxed) {
                    pause.inspect(|why| tracing::warn!("{why}"));
                }
                has_passed.fetch_or(pacing.is_idle(), Ordering::Relaxed);
                Ok(())
            };
            jobs.push(every(PASS_CHECK, Box::new(pass))?);
        }
        Ok(Running { sources, _jobs: jobs })
    }

    pub fn engine(&self) -> Arc<Engine> {
        self.engine.borrow().clone()
    }

    /// Waits until `retired` has been replaced.
    pub async fn engine_after(&self, retired: &Arc<Engine>) -> Arc<Engine> {
        let _ = self.engine.subscribe().wait_for(|engine| !Arc::ptr_eq(engine, retired)).await;
        self.engine()
    }

    pub fn is_ready(&self) -> bool {
        self.has_passed.load(Ordering::Relaxed) || self.started.elapsed() > FIRST_PASS_AWAITED
    }

    pub fn status(&self) -> Result<Status> {
        let mut status = self.engine().status()?;
        let broken = lock(&self.broken_edit);
        status
            .notes
            .extend(broken.iter().map(|error| format!("the last edit is not applied: {error}")));
        Ok(status)
    }

    /// `run`, on the definitions that are on disk now. `first` comes before its pass, which a later
    /// edit cuts short.
    pub fn run(
        &self,
        first: impl FnOnce(&Engine) -> Result<()>,
        progress: &dyn Progress,
    ) -> Result<RunReport> {
        let (changes, engine) = self.apply(first, progress)?;
        Ok(engine.run(progress)?.with_changes(changes))
    }

    /// A command that writes, on the definitions that are on disk now.
    pub fn apply_edits(
        &self,
        command: impl FnOnce(&Engine) -> Result<()>,
        progress: &dyn Progress,
    ) -> Result<()> {
        self.apply(command, progress).map(drop)
    }

    fn apply(
        &self,
        command: impl FnOnce(&Engine) -> Result<()>,
        progress: &dyn Progress,
    ) -> Result<(Vec<TableChange>, Arc<Engine>)> {
        let mut running = lock(&self.running);
        let (changes, engine) = (self.reload(&mut running, Some(progress))?, self.engine());
        command(&engine).map(|()| (changes, engine))
    }

    /// A command that writes, on the definitions that are running.
    pub fn write<T>(&self, command: impl FnOnce(&Engine) -> Result<T>) -> Result<T> {
        let _running = lock(&self.running);
        command(&self.engine())
    }

    /// Applies edits as they are saved, until the result is dropped.
    pub fn watch(self: &Arc<Self>) -> Result<impl Sized + use<>> {
        let service = self.clone();
        let (mut seen, mut tried) =
            (None, lock(&self.running).as_ref().map(|it| Ok(it.sources.clone())));
        Periodic::start(WATCH_EVERY, move || {
            let sources = Some(service.engine().project.sources_now().map_err(|it| it.to_string()));
            // An editor may save in steps, so a text must be seen twice.
            if std::mem::replace(&mut seen, sources.clone()) == sources && sources != tried {
                tried = sources;
                service
                    .reload(&mut lock(&service.running), None)
                    .context("the last good definitions keep running")?;
            }
            Ok(())
        })
    }

    /// Says what it changed in each table. A `command` gets the first pass.
    fn reload(
        &self,
        running: &mut Option<Running>,
        command: Option<&dyn Progress>,
    ) -> Result<Vec<TableChange>> {
        let outcome = self.replace_engine(running, command);
        *lock(&self.broken_edit) = outcome.as_ref().err().map(|error| format!("{error:#}"));
        outcome
    }

    fn replace_engine(
        &self,
        running: &mut Option<Running>,
        command: Option<&dyn Progress>,
    ) -> Result<Vec<TableChange>> {
        let sources = running.as_ref().context("the server is stopping")?.sources.clone();
        let old = self.engine();
        let project = Project::read(&old.project.root, self.environment.as_deref())?;
        if project.sources == sources {
            return Ok(Vec::new());
        }
        let (settings, before) = (&project.settings, old.settings());
        ensure!(
            settings.lake == before.lake && settings.listeners.listens_like(&before.listeners),
            "`lake`, `http`, `postgres`, `flight`, `token` and the TLS files change only when the server is started again"
        );
        let trial = Engine::new(project.clone(), Access::Read, &self.host, Some(&old))?;
        let (mut changes, writer) = (trial.check_definitions(&trial.state()?)?, old.writer()?);
        if changes.iter().any(|it| it.rewritten_bytes > 0) {
            // Ingest goes on meanwhile. Vacuum must not, as it would take these files for a crash's.
            let _no_housekeeping = lock(&writer.next_vacuum);
            let state = trial.state()?;
            changes = trial.check_definitions(&state)?;
            *lock(&writer.custody.rewritten) =
                trial.rewrite_ahead(&state, command.unwrap_or(&()))?;
            old.winding_down.cancel();
        }
        drop(trial);

        // What cannot be flushed now is in the log, where the next engine finds it.
        let _ = self.wind_down(running);
        let open = |project| {
            let opened = Engine::new(project, Access::Serve, &self.host, Some(&old));
            lock(&writer.custody.rewritten).clear();
            opened
        };
        let (engine, outcome) = match open(project) {
            Ok(engine) => (engine, Ok(changes)),
            Err(error) => match open(old.project.clone()) {
                Ok(engine) => (engine, Err(error)),
                Err(_) => {
                    self.failed.cancel();
                    return Err(error
                        .context("the definitions are applied only in part, so the server stops"));
                }
            },
        };
        let sources = engine.project.sources.clone();
        if command.is_some() {
            engine.writer()?.pacing.hold_passes(self.host.clock.elapsed());
        }
        self.engine.send_replace(engine.into());
        *running = Some(self.start_jobs(sources)?);
        outcome.inspect(|_| tracing::info!("applied the changed definitions"))
    }

    /// Takes no more events, and commits those that were acknowledged.
    fn wind_down(&self, running: &mut Option<Running>) -> Result<()> {
        let engine = self.engine();
        engine.winding_down.cancel();
        *running = None;
        let writer = engine.writer()?;
        writer.tables.iter().for_each(|table| table.intake.close());
        let flushed = engine.flush_all().and(engine.write_history());
        writer.retire();
        flushed
    }

    /// A load or refresh under way is given up. The next start does it again.
    pub fn stop(&self) -> Result<()> {
        ensure!(
            !self.failed.is_cancelled(),
            "a change of definitions failed part of the way; start the server again"
        );
        self.engine().winding_down.cancel();
        self.wind_down(&mut lock(&self.running))
            .context("the last flush failed; the events stay in the log for the next start")
    }
}
