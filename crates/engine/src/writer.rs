//! What the one process that writes to a lake knows of it. Each table has one committer at a time,
//! and readers see its commits only once they are published here.

use std::collections::HashSet;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, TryLockError};

use anyhow::{Result, ensure};
use penstock_decode::Target;
use penstock_ingest::{Budget, Intake, Intaker, Loader, PinnedTable, Progress, Rewritten, Stored};
use penstock_project::{Name, Table};
use penstock_query::Rules;
use penstock_store::threads::lock;
use penstock_store::{Held, Pinned, Snapshot, WriterLock};
use penstock_timeline::Instant;

use crate::deliveries::Deliverers;
use crate::history::History;
use crate::pacing::Pacing;
use crate::state::Place;
use crate::troubles::Troubles;
use crate::{Engine, Metrics};

/// What outlasts a change of definitions.
pub(crate) struct Custody {
    _lock: WriterLock,
    pub held: Held,
    pub metrics: Metrics,
    pub history: History,
    pub deliverers: Deliverers,
    /// Files for a change of columns that is yet to be committed.
    pub rewritten: Mutex<Rewritten>,
    /// The copies that a user wants made again.
    pub resnapshots: Mutex<HashSet<Name>>,
}

impl Custody {
    pub fn acquire(lake: &Path) -> Result<Self> {
        let (held, metrics, history, deliverers, rewritten, resnapshots) = Default::default();
        Ok(Custody {
            _lock: WriterLock::acquire(lake)?,
            held,
            metrics,
            history,
            deliverers,
            rewritten,
            resnapshots,
        })
    }
}

pub(crate) struct Writer {
    pub custody: Arc<Custody>,
    pub tables: Vec<TableSlot>,
    derived: Vec<(Committer, Mutex<Arc<Snapshot>>)>,
    pub budget: Arc<Budget>,
    pub troubles: Troubles,
    pub pacing: Pacing,
    /// Held during housekeeping, so that vacuum never meets the unfinished files of a compaction.
    /// In elapsed time.
    pub next_vacuum: Mutex<i64>,
    is_retired: AtomicBool,
}

pub(crate) struct TableSlot {
    committer: Committer,
    pub intake: Intake,
    /// Unless its rules read the clock.
    intaker: Option<Arc<Intaker>>,
    pub files_read_at: Mutex<Option<Instant>>,
}

/// Holds whether a commit may have landed unseen.
#[derive(Default)]
struct Committer(Mutex<bool>);

impl TableSlot {
    pub fn files_read_at(&self) -> Option<Instant> {
        *lock(&self.files_read_at)
    }

    pub fn is_busy(&self) -> bool {
        matches!(self.committer.0.try_lock(), Err(TryLockError::WouldBlock))
    }
}

impl Writer {
    pub fn open(engine: &Engine, custody: Arc<Custody>, rules: Vec<Rules>) -> Result<Self> {
        let (settings, definitions) = (engine.settings(), &engine.project.definitions.tables);
        if engine.serving.is_some() {
            engine.local.create()?;
        }
        let disks = [engine.local.folder.clone(), engine.folder.lake.clone()];
        let budget = Arc::new(Budget::new(
            settings.ingest_memory,
            engine.local.disk.clone(),
            settings.disk_reserve,
            disks,
        ));
        let (logs, pacing) = (engine.local.logs()?, Pacing::default());
        let slot = |((table, stored), rules): ((&Table, Stored), Rules)| {
            let counters = custody.metrics.events_of(&table.name);
            let traffic = pacing.traffic.clone();
            let count = move |it: &crate::Receipt| {
                counters.add(it.accepted, it.rejected, it.duplicate);
                traffic.add(it.accepted + it.rejected + it.duplicate);
            };
            Ok(TableSlot {
                committer: Committer::default(),
                intake: Intake::open(stored, &logs, &budget, Box::new(count))?,
                intaker: (!rules.is_volatile).then(|| engine.new_intaker(table, rules)),
                files_read_at: Mutex::default(),
            })
        };
        let tables = definitions.iter().zip(engine.open_tables(definitions)?).zip(rules).map(slot);
        let derived = engine.open_all(engine.derived_specs())?.into_iter();
        Ok(Writer {
            tables: tables.collect::<Result<_>>()?,
            derived: derived.map(|snapshot| (Committer::default(), Mutex::new(snapshot))).collect(),
            custody,
            budget,
            troubles: Troubles::new(engine.session.lake.clock.clone(), engine.winding_down.clone()),
            pacing,
            next_vacuum: Mutex::new(i64::MIN),
            is_retired: false.into(),
        })
    }

    pub fn pin(&self) -> (Vec<PinnedTable>, Vec<Pinned>) {
        let mut derived: Vec<Pinned> =
            self.derived.iter().rev().map(|(_, current)| lock(current).clone().into()).collect();
        derived.reverse();
        (self.tables.iter().map(|table| table.intake.pin()).collect(), derived)
    }

    pub fn latest(&self, place: Place) -> Arc<Snapshot> {
        match place {
            Place::Table { at, part } => {
                self.tables[at].intake.stored().snapshots().nth(part).expect("a part of it").clone()
            }
            Place::Derived(at) => lock(&self.derived[at].1).clone(),
        }
    }

    fn take<'a>(&self, committer: &'a Committer) -> Result<MutexGuard<'a, bool>> {
        let is_in_doubt = lock(&committer.0);
        ensure!(!self.is_retired.load(Ordering::SeqCst), "the definitions have just been replaced");
        Ok(is_in_doubt)
    }

    /// Waits for the commits under way, and allows no more: another engine is to take over.
    pub fn retire(&self) {
        self.is_retired.store(true, Ordering::SeqCst);
        let committers =
            self.tables.iter().map(|it| &it.committer).chain(self.derived.iter().map(|it| &it.0));
        committers.for_each(|committer| drop(lock(&committer.0)));
    }
}

impl Engine {
    fn new_intaker(&self, table: &Table, rules: Rules) -> Arc<Intaker> {
        Arc::new(Intaker {
            table: table.clone(),
            target: Target::of(table, self.zone()),
            message_target: Target::of_message(table, self.zone()),
            rules: Box::new(rules),
        })
    }

    pub(crate) fn intaker(&self, at: usize) -> Result<Arc<Intaker>> {
        let table = &self.project.definitions.tables[at];
        match self.writer()?.tables[at].intaker.clone() {
            Some(intaker) => Ok(intaker),
            None => Ok(self.new_intaker(table, Rules::new(&self.session, table)?)),
        }
    }

    /// Runs `change` as the table's committer, and publishes what it has committed, error or not.
    pub(crate) fn change_table<T>(
        &self,
        at: usize,
        progress: &dyn Progress,
        change: impl FnOnce(&Loader, &mut Stored) -> Result<T>,
    ) -> Result<T> {
        let (writer, tables) = (self.writer()?, &self.project.definitions.tables);
        let slot = &writer.tables[at];
        let mut is_in_doubt = writer.take(&slot.committer)?;
        let mut stored = slot.intake.stored();
        if std::mem::replace(&mut *is_in_doubt, true) {
            let found = self.open_tables(&tables[at..=at])?.remove(0);
            stored
                .snapshots_mut()
                .zip(found.snapshots())
                .for_each(|(own, found)| adopt(own, found));
            slot.intake.publish(stored.clone());
        }
        let (rules, threads) = (&*self.intaker(at)?.rules, self.session.threads);
        let is_stopped = &|| self.winding_down.is_cancelled();
        let loader = Loader {
            table: &tables[at],
            folder: &self.folder,
            rules,
            sorter: &self.session,
            progress,
            threads,
            is_stopped,
        };
        let outcome = change(&loader, &mut stored);
        slot.intake.publish(stored);
        *is_in_doubt = outcome.is_err();
        outcome
    }

    /// The same for any one Delta table.
    pub(crate) fn change<T>(
        &self,
        place: Place,
        change: impl FnOnce(&mut Arc<Snapshot>) -> Result<T>,
    ) -> Result<T> {
        let at = match place {
            Place::Derived(at) => at,
            Place::Table { at, part } => {
                return self.change_table(at, &(), |loader, stored| {
                    // A load's ledger may name reject files that nothing else knows of yet.
                    loader.complete(stored)?;
                    change(stored.snapshots_mut().nth(part).expect("a part of this table"))
                });
            }
        };
        let writer = self.writer()?;
        let (committer, current) = &writer.derived[at];
        let mut is_in_doubt = writer.take(committer)?;
        let mut snapshot = lock(current).clone();
        if std::mem::replace(&mut *is_in_doubt, true) {
            adopt(&mut snapshot, &self.open_all(self.derived_specs().skip(at).take(1))?[0]);
        }
        let outcome = change(&mut snapshot);
        *lock(current) = snapshot;
        *is_in_doubt = outcome.is_err();
        outcome
    }
}

/// A table that is still unborn keeps the id that its log is named by.
fn adopt(own: &mut Arc<Snapshot>, found: &Arc<Snapshot>) {
    if found.version.is_some() {
        *own = found.clone();
    }
}
