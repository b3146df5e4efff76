//! What keeps one caller's queries from spoiling another's: queues, memory and processor time.

use std::collections::BTreeMap;
use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures::executor::block_on;
use penstock_project::{Class, ClassLimits, Role, Settings};
use penstock_query::Session;
use penstock_store::Lake;
use penstock_timeline::HOUR;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::runtime::Runtime;
use crate::{Caller, Fault};

const INTERACTIVE_CONCURRENCY: usize = 64;
const QUEUE: u16 = 64;

/// Of one query.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub class: Class,
    pub time: Duration,
    pub scan_bytes: Option<usize>,
}

fn of_class(settings: &Settings, class: Class) -> ClassLimits {
    settings.classes.get(class.name()).cloned().unwrap_or_default()
}

impl Limits {
    pub fn of(settings: &Settings, role: Option<&Role>) -> Self {
        let class = role.map(|it| it.class).unwrap_or_default();
        let usual = if class == Class::Batch { HOUR } else { settings.query_timeout };
        let shared = of_class(settings, class);
        let time = role.and_then(|it| it.timeout).or(shared.timeout).unwrap_or(usual);
        let scan_bytes = role.and_then(|it| it.max_scan).or(shared.max_scan);
        Limits { class, time: Duration::from_micros(time as u64), scan_bytes }
    }
}

/// A query's places among those that run.
pub(crate) type Turn = Vec<OwnedSemaphorePermit>;

struct Gate {
    /// For messages.
    owner: String,
    running: Arc<Semaphore>,
    waiting: Semaphore,
}

impl Gate {
    fn new(owner: String, concurrency: usize, class: &ClassLimits) -> Self {
        let waiting = Semaphore::new(class.queue.unwrap_or(QUEUE).into());
        Gate { owner, running: Semaphore::new(concurrency).into(), waiting }
    }

    fn enter(&self, caller: &Caller) -> Result<OwnedSemaphorePermit> {
        if let Ok(place) = self.running.clone().try_acquire_owned() {
            return Ok(place);
        }
        let _in_queue = self.waiting.try_acquire().map_err(|_| {
            Fault::Busy.error(format!("too many queries of {} are running and waiting", self.owner))
        })?;
        let place = block_on(caller.stop.run_until_cancelled(self.running.clone().acquire_owned()));
        Ok(place.ok_or_else(|| caller.interruption())??)
    }
}

struct ClassShare {
    gate: Gate,
    session: Session,
    _runtime: Runtime,
}

/// What a role has to itself.
struct RoleShare {
    gate: Option<Gate>,
    session: Option<Session>,
}

pub(crate) struct Workloads {
    /// `batch` only if a role has it.
    classes: Vec<ClassShare>,
    roles: BTreeMap<String, RoleShare>,
}

/// Lets every other thread go first. Only Linux has a priority for each thread.
fn give_way() {
    #[cfg(target_os = "linux")]
    let _ = rustix::process::setpriority_process(Some(rustix::thread::gettid()), 19);
}

impl Workloads {
    pub fn new(settings: &Settings, lake: &Lake, threads: usize) -> Result<Self> {
        let count = |it: NonZeroU16| usize::from(it.get());
        let class_share = |class: Class| {
            let (limits, is_batch) = (of_class(settings, class), class == Class::Batch);
            let runtime = Runtime::new(threads, |it| {
                is_batch.then(|| it.on_thread_start(give_way));
            })?;
            let (concurrency, memory) = match is_batch {
                true => (threads.div_ceil(2), settings.query_memory / 2),
                false => (INTERACTIVE_CONCURRENCY, settings.query_memory),
            };
            let lake = Lake { runtime: runtime.handle(), ..lake.clone() };
            let owner = format!("the class `{}`", class.name());
            Ok(ClassShare {
                gate: Gate::new(owner, limits.concurrency.map_or(concurrency, count), &limits),
                session: Session::new(&lake, limits.memory.unwrap_or(memory), threads)?,
                _runtime: runtime,
            })
        };
        let is_used = |class: &Class| {
            *class == Class::Interactive || settings.roles.values().any(|it| it.class == *class)
        };
        let classes =
            Class::ALL.into_iter().filter(is_used).map(class_share).collect::<Result<Vec<_>>>()?;
        let role_share = |(name, role): (&String, &Role)| {
            let (lake, limits) =
                (&classes[role.class as usize].session.lake, of_class(settings, role.class));
            let gate = |most| Gate::new(format!("the role `{name}`"), count(most), &limits);
            let session = role.memory.map(|it| Session::new(lake, it, threads)).transpose()?;
            Ok((name.clone(), RoleShare { gate: role.concurrency.map(gate), session }))
        };
        let roles = settings.roles.iter().map(role_share).collect::<Result<_>>()?;
        Ok(Workloads { classes, roles })
    }

    fn shares(&self, caller: &Caller) -> (&ClassShare, Option<&RoleShare>) {
        let class = caller.limits.map(|it| it.class).unwrap_or_default();
        (&self.classes[class as usize], caller.rights.token().map(|it| &self.roles[&it.role]))
    }

    pub fn session(&self, caller: &Caller) -> &Session {
        let (class, role) = self.shares(caller);
        role.and_then(|it| it.session.as_ref()).unwrap_or(&class.session)
    }

    /// Waits for a place. The thread of a batch query keeps its low priority.
    pub fn admit(&self, caller: &Caller) -> Result<Turn> {
        let Some(limits) = caller.limits else { return Ok(Turn::new()) };
        let (class, role) = self.shares(caller);
        let gates = role.and_then(|it| it.gate.as_ref()).into_iter().chain([&class.gate]);
        let turn = gates.map(|gate| gate.enter(caller)).collect();
        (limits.class == Class::Batch).then(give_way);
        turn
    }
}
