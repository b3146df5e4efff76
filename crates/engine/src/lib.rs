//! An open project, and the one API through which anything reads or changes it.

mod evolve;
mod init;
mod plan;
mod run;
mod sql;
mod state;
mod status;
mod times;

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use object_store::ObjectStore;
use object_store::memory::InMemory;
use penstock_ingest::{Folder, specs};
use penstock_project::{Definitions, Project, Settings};
use penstock_query::{Catalog, Rules, Session};
use penstock_store::{DurableFolder, Lake, Snapshot, WriterLock};
use penstock_timeline::{Clock, SystemClock, Zone};
use penstock_views::Materialized;
use tokio::runtime::Runtime;

pub use init::{Started, init};
pub use penstock_ingest::{LoadReport, Progress, RejectNote};
pub use plan::{EventCost, Plan, Reach, TablePlan, ViewAction, ViewPlan};
pub use run::{LoadSource, RunReport, TableRun, ViewRun};
pub use sql::{Answer, Caveat, Statement};
pub use status::{Kind, Open, RelationStatus, Status};
pub use times::{Span, Time};

/// What a project runs on. Tests move the clock and fail the storage.
#[derive(Clone)]
pub struct Host {
    pub clock: Arc<dyn Clock>,
    pub threads: usize,
    pub storage: Arc<WrapStorage>,
}

/// Given the lake's storage, returns the storage to use.
pub type WrapStorage = dyn Fn(Arc<dyn ObjectStore>) -> Arc<dyn ObjectStore> + Send + Sync;

impl Default for Host {
    fn default() -> Self {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        Host { clock: Arc::new(SystemClock), threads, storage: Arc::new(|storage| storage) }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// Touches nothing, and needs no lock.
    Read,
    /// Holds the lake's lock for as long as the engine lives.
    Write,
}

pub struct Engine {
    project: Project,
    folder: Folder,
    session: Session,
    /// In dependency order.
    views: Vec<Materialized>,
    lock: Option<WriterLock>,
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
        Self::new(Project::read(root, environment)?, access, host)
    }

    /// An engine with no tables, for querying the files in `root`.
    pub fn without_project(root: &Path, host: &Host) -> Result<Self> {
        let root = fs_err::canonicalize(root)?;
        Self::new(
            Project { root, settings: Settings::default(), definitions: Definitions::default() },
            Access::Read,
            host,
        )
    }

    fn new(project: Project, access: Access, host: &Host) -> Result<Self> {
        let folder =
            Folder { root: project.root.clone(), lake: project.root.join(&project.settings.lake) };
        let lock =
            (access == Access::Write).then(|| WriterLock::acquire(&folder.lake)).transpose()?;
        let storage: Arc<dyn ObjectStore> = match folder.lake.try_exists()? {
            true => Arc::new(DurableFolder::new(&folder.lake)?),
            false => Arc::new(InMemory::new()),
        };
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        if access == Access::Write {
            // Each thread that reads or writes a file keeps memory of its own in the allocator.
            runtime.max_blocking_threads(host.threads + 2);
        }
        let runtime = runtime.worker_threads(host.threads).enable_time().build()?;
        let (clock, zone) = (host.clock.clone(), project.settings.zone);
        let lake = Lake {
            storage: (host.storage)(storage),
            runtime: runtime.handle().clone(),
            clock,
            zone,
        };
        let memory = match access {
            Access::Read => project.settings.query_memory,
            Access::Write => project.settings.refresh_memory,
        };
        let session = Session::new(&lake, memory, host.threads)?;
        let mut catalog = Catalog::default();
        for table in &project.definitions.tables {
            Rules::new(&session, table)?;
            for (name, spec) in specs(table, zone) {
                let empty = Snapshot::unborn(&lake, &name.schema, &name.name, spec);
                catalog.add_table(name, empty);
            }
        }
        let views = penstock_views::compile(&session, &project.definitions.views, &mut catalog)?;
        Ok(Engine { project, folder, session, views, lock, _runtime: runtime })
    }

    pub fn zone(&self) -> Zone {
        self.session.lake.zone
    }
}
