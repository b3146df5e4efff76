//! Results that are given again while nothing that they read has changed. Each names the exact
//! versions that it is of, so nothing is ever invalidated. New definitions start a new cache.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::sql::sqlparser::ast;
use penstock_project::Name;
use penstock_query::Session;
use penstock_store::threads::lock;
use quick_cache::Weighter;
use serde_json::json;

use super::planning::Reading;
use crate::state::{Place, State};
use crate::{Caller, Engine};

/// One result takes at most one part in this many.
const LEAST_RESULTS: usize = 16;
/// About what a parsed statement takes, for each byte of its text.
const SYNTAX_BYTES: usize = 64;

/// A statement with its parameters, and the role and values of the token that asks.
type Key = (ast::Statement, String);

/// A table's id and version, and the ids of its unflushed chunks.
type Version = (String, Option<u64>, Vec<u64>);

pub(super) struct Cached {
    pub schema: SchemaRef,
    pub batches: Vec<RecordBatch>,
    pub reading: Arc<Reading>,
    versions: Vec<Version>,
    bytes: usize,
}

#[derive(Clone)]
struct Bytes;

impl Weighter<Key, Arc<Cached>> for Bytes {
    fn weight(&self, _: &Key, result: &Arc<Cached>) -> u64 {
        result.bytes as u64
    }
}

pub(super) struct Cache {
    results: Mutex<quick_cache::unsync::Cache<Key, Arc<Cached>, Bytes>>,
    largest: usize,
}

impl Cache {
    pub fn new(bytes: usize) -> Self {
        let results = quick_cache::unsync::Cache::with_weighter(bytes as u64, Bytes);
        Cache { results: results.into(), largest: bytes / LEAST_RESULTS }
    }
}

/// Where a statement's result would be.
pub(super) struct Slot(Arc<Cache>, Key);

/// A result that is being read for the first time.
pub(super) struct Filling(Slot, Cached);

impl Filling {
    /// `None` if it can change while the versions stay.
    pub fn new(
        engine: &Engine,
        slot: Slot,
        state: &State,
        schema: &SchemaRef,
        reading: &Arc<Reading>,
    ) -> Option<Self> {
        let is_live = reading.scanned.iter().any(|it| it.1);
        let goes_by_clock = engine
            .views
            .iter()
            .any(|it| it.final_after.is_some() && reading.needed.contains(&it.name));
        (!(is_live && goes_by_clock) && !reading.needed.iter().any(Name::is_system)).then(|| {
            let bytes = SYNTAX_BYTES * slot.1.0.to_string().len();
            let (schema, versions) = (schema.clone(), engine.versions(state, reading));
            Filling(
                slot,
                Cached { schema, batches: Vec::new(), reading: reading.clone(), versions, bytes },
            )
        })
    }

    /// `None` once it is too large.
    pub fn with(mut self, batch: &RecordBatch) -> Option<Self> {
        self.1.bytes += self.1.batches.push_mut(batch.clone()).get_array_memory_size();
        (self.1.bytes <= self.0.0.largest).then_some(self)
    }

    pub fn finish(self) {
        let Filling(Slot(cache, key), result) = self;
        lock(&cache.results).insert(key, result.into());
    }
}

impl Engine {
    pub(super) fn cache_slot(
        &self,
        session: &Session,
        statement: &ast::Statement,
        named: Option<&HashSet<Name>>,
        caller: &Caller,
    ) -> Option<Slot> {
        let cache = &self.serving.as_ref()?.cache;
        let named = named.filter(|_| caller.limits.is_some() && cache.largest > 0)?;
        let mut views = self.project.definitions.views.iter();
        let is_volatile = session.volatile_call(statement).is_some()
            || views
                .any(|it| named.contains(&it.name) && session.volatile_call(&it.query).is_some());
        let asker = json!(caller.rights.token().map(|it| (&it.role, &it.values)));
        (!is_volatile).then(|| Slot(cache.clone(), (statement.clone(), asker.to_string())))
    }

    pub(super) fn cached(&self, Slot(cache, key): &Slot, state: &State) -> Option<Arc<Cached>> {
        let result = lock(&cache.results).get(key)?.clone();
        (result.versions == self.versions(state, &result.reading)).then_some(result)
    }

    fn versions(&self, state: &State, reading: &Reading) -> Vec<Version> {
        let is_live = reading.scanned.iter().any(|it| it.1);
        let counts = |name: &Name| match is_live {
            true => reading.needed.contains(name),
            false => reading.scanned.iter().any(|it| it.0 == *name),
        };
        let relations = self.relations(state).filter(|it| counts(&it.0));
        let version = |(_, place, pinned): (_, _, &penstock_store::Pinned)| {
            // A delete puts no row in a keyed table's tail.
            let changes = match place {
                Place::Table { at, .. } => state.tables[at].unflushed.as_ref(),
                Place::Derived(_) => None,
            };
            let chunks = pinned.tail.iter().chain(changes.into_iter().flat_map(|it| &it.chunks));
            (pinned.snapshot.id.clone(), pinned.snapshot.version, chunks.map(|it| it.id).collect())
        };
        relations.map(version).collect()
    }
}
