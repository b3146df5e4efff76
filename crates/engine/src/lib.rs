//! An open project, and the one API through which anything reads or changes it.

mod access;
mod backfill;
mod caller;
mod cases;
mod databases;
mod deliveries;
mod evolve;
mod expiry;
mod fault;
mod graph;
mod history;
mod housekeeping;
mod init;
mod intake;
mod local;
mod metrics;
mod pacing;
mod pass;
mod periodic;
mod plan;
mod redefine;
mod registry;
mod report;
mod reporting;
mod rollback;
mod run;
mod runtime;
mod service;
mod sql;
mod state;
mod status;
mod timekeeper;
mod times;
mod topics;
mod troubles;
mod undefined;
mod workloads;
mod writer;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use object_store::ObjectStore;
use object_store::memory::InMemory;
use penstock_ingest::{Folder, specs};
use penstock_project::{Definitions, Name, Project, Role, STATE_FOLDER, Settings};
use penstock_query::{Catalog, Rules, Session};
use penstock_store::{DurableFolder, Lake, Snapshot};
use penstock_timeline::{Clock, SystemClock, Zone};
use penstock_views::Materialized;
use penstock_wal::{Disk, LocalDisk};

pub use access::{Credential, Rights, TokenSummary, Verifier};
pub use backfill::{BackfillPlan, BackfillStep};
pub use caller::Caller;
pub use cases::Difference;
pub use deliveries::SinkRun;
pub use expiry::Expiry;
pub use fault::Fault;
pub use housekeeping::Chore;
pub use init::{Copied, Started, init, init_from};
pub use intake::Outcomes;
pub use metrics::Metrics;
pub use penstock_decode::parse_time;
pub use penstock_ingest::{LoadReport, Progress, Refusal, RejectNote, ReplayReport, is_quick};
pub use penstock_query::{Parameter, Parameters, Stop, parameter_names};
pub use penstock_store::type_name;
pub use penstock_wire::{Identity, Parcel, Receipt, Request};
pub use plan::{EventCost, Plan, Reach, TablePlan, ViewAction, ViewPlan};
pub use registry::{SchemaError, SchemaVersion};
pub use report::{RunReport, TableRun, ViewRun};
pub use reporting::Report;
pub use rollback::RolledBack;
pub use run::LoadSource;
pub use service::Service;
pub use sql::{Answer, Caveat, Description, Statement};
pub use status::{
    AuditStatus, BackfillStatus, Drift, Kind, LateStatus, Open, Outstanding, RelationStatus,
    SenderState, SenderStatus, Status,
};
pub use times::{Span, Time};

use access::Token;
use local::LocalState;
use runtime::Runtime;
use sql::Serving;
use timekeeper::Timekeeper;
use writer::{Custody, Writer};

/// What a project runs on. Tests move the clock, fail the storage and cut the disk's power.
#[derive(Clone)]
pub struct Host {
    pub clock: Arc<dyn Clock>,
    pub threads: usize,
    pub storage: Arc<WrapStorage>,
    /// Holds the log.
    pub disk: Arc<dyn Disk>,
}

/// Given the lake's storage, returns the storage to use.
pub type WrapStorage = dyn Fn(Arc<dyn ObjectStore>) -> Arc<dyn ObjectStore> + Send + Sync;

impl Default for Host {
    fn default() -> Self {
        Host {
            clock: Arc::new(SystemClock),
            threads: std::thread::available_parallelism().map_or(1, usize::from),
            storage: Arc::new(|storage| storage),
            disk: Arc::new(LocalDisk),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// Touches nothing, and needs no lock.
    Read,
    /// Holds the lake's lock for as long as the engine lives.
    Write,
    /// As `Write`, and takes events, with the definitions applied. Queries are logged, and get
    /// memory and threads of their own.
    Serve,
}

pub struct Engine {
    project: Project,
    folder: Folder,
    local: LocalState,
    timekeeper: Arc<Timekeeper>,
    /// For the engine's own work, and in a command for its queries too.
    session: Session,
    serving: Option<Serving>,
    roles: BTreeMap<String, Arc<Role>>,
    tokens: Mutex<Vec<Arc<Token>>>,
    /// In dependency order.
    views: Vec<Materialized>,
    writer: Option<Writer>,
    /// Ends the loads, refreshes and housekeeping under way. A flush goes on.
    winding_down: Stop,
    /// Last, as the fields above may use it while they are dropped.
    _runtime: Runtime,
}

impl Engine {
    /// Reads and checks the project in `root`, with the settings of `environment` if one is named.
    pub fn open(
        root: &Path,
        environment: Option<&str>,
        access: Access,
        host: &Host,
    ) -> Result<Self> {
        Self::new(Project::read(root, environment)?, access, host, None)
    }

    /// The project alone, as if its lake were empty and it had no files. It needs no secret.
    pub fn offline(root: &Path, environment: Option<&str>, host: &Host) -> Result<Self> {
        let mut project = Project::read_offline(root, environment)?;
        project.settings.lake = Path::new(STATE_FOLDER).join("no lake");
        project.definitions.tables.iter_mut().for_each(|table| table.files.clear());
        Self::new(project, Access::Read, host, None)
    }

    /// An engine with no tables, for querying the files in `root`.
    pub fn without_project(root: &Path, host: &Host) -> Result<Self> {
        let root = fs_err::canonicalize(root)?;
        let (settings, definitions) = (Settings::default(), Definitions::default());
        Self::new(
            Project { root, settings, definitions, sources: Vec::new() },
            Access::Read,
            host,
            None,
        )
    }

    /// A writer takes the lake's lock, unless it follows a `previous` one in this process.
    fn new(
        project: Project,
        access: Access,
        host: &Host,
        previous: Option<&Engine>,
    ) -> Result<Self> {
        let settings = &project.settings;
        let folder = Folder { root: project.root.clone(), lake: project.root.join(&settings.lake) };
        let custody = match (access, previous) {
            (Access::Read, _) => None,
            (_, Some(previous)) => Some(previous.writer()?.custody.clone()),
            (_, None) => Some(Arc::new(Custody::acquire(&folder.lake)?)),
        };
        let storage: Arc<dyn ObjectStore> = match folder.lake.try_exists()? {
            true => Arc::new(DurableFolder::new(&folder.lake)?),
            false => Arc::new(InMemory::new()),
        };
        // Each thread that reads or writes a file keeps memory of its own in the allocator.
        let runtime = Runtime::new(host.threads, |it| {
            custody.is_some().then(|| it.max_blocking_threads(host.threads + 2));
        })?;
        let lake = Lake {
            storage: (host.storage)(storage),
            runtime: runtime.handle(),
            clock: host.clock.clone(),
            zone: settings.zone,
            held: custody.as_ref().map(|it| it.held.clone()).unwrap_or_default(),
        };
        let memory =
            if custody.is_some() { settings.refresh_memory } else { settings.query_memory };
        let session = Session::new(&lake, memory, host.threads)?;
        let serving =
            (access == Access::Serve).then(|| Serving::new(settings, &lake, host.threads));
        let local = LocalState::of(&project, host.disk.clone());
        let rules = project.definitions.tables.iter().map(|table| Rules::new(&session, table));
        let rules = rules.collect::<Result<Vec<_>, _>>()?;
        let mut engine = Engine {
            views: compile(&session, &project)?,
            roles: settings
                .roles
                .iter()
                .map(|(name, it)| (name.clone(), it.clone().into()))
                .collect(),
            tokens: Mutex::default(),
            timekeeper: match previous {
                Some(previous) => previous.timekeeper.clone(),
                None => Arc::new(Timekeeper::new(host.clock.clone(), &local, custody.is_some())),
            },
            serving: serving.transpose()?,
            writer: None,
            winding_down: Stop::new(),
            project,
            folder,
            local,
            session,
            _runtime: runtime,
        };
        engine.check_retentions()?;
        engine.topics().try_for_each(|(_, topic)| engine.start_of(topic).map(drop))?;
        engine.writer = custody.map(|custody| Writer::open(&engine, custody, rules)).transpose()?;
        if access == Access::Serve {
            engine.read_tokens()?;
            engine.apply_definitions()?;
            let (tables, now) = (&engine.project.definitions.tables, engine.timekeeper.read().now);
            for (table, slot) in tables.iter().zip(&engine.writer()?.tables) {
                let sender = table
                    .topic
                    .as_ref()
                    .map(topics::sender_name)
                    .or(table.replica.as_ref().map(databases::sender_name));
                sender.into_iter().for_each(|name| slot.intake.expect_sender(name, now));
            }
        }
        Ok(engine)
    }

    fn writer(&self) -> Result<&Writer> {
        self.writer.as_ref().context("the project was opened for reading only")
    }

    pub fn zone(&self) -> Zone {
        self.session.lake.zone
    }

    pub fn settings(&self) -> &Settings {
        &self.project.settings
    }

    /// Ends a pause that a jump of the clock has caused.
    pub fn trust_clock(&self) {
        self.timekeeper.trust();
    }
}

fn compile(
    session: &Session,
    Project { definitions, settings, .. }: &Project,
) -> Result<Vec<Materialized>> {
    let (mut catalog, lake) = (Catalog::default(), &session.lake);
    let tables = definitions.tables.iter().flat_map(|table| specs(table, lake.zone));
    for (name, spec) in tables.chain(history::specs(lake.zone)) {
        let empty = Snapshot::unborn(lake, &name.schema, &name.name, spec);
        catalog.add_table(name, Arc::new(empty).into());
    }
    catalog.add_table(Name::schema_versions(), registry::empty(lake));
    let views = penstock_views::compile(session, &definitions.views, &mut catalog)?;
    reporting::check_measures(&definitions.measures, session, &catalog)?;
    access::check_roles(settings, session, &catalog).map(|()| views)
}
