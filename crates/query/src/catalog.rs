use std::collections::BTreeMap;
use std::sync::Arc;

use datafusion::catalog::TableProvider;
use datafusion::datasource::ViewTable;
use datafusion::logical_expr::LogicalPlan;
use penstock_project::{Name, hidden};
use penstock_store::Snapshot;
use penstock_timeline::Bucket;

use crate::{FileTable, StoredTable};

/// The relations that a query can name, each pinned to one snapshot.
#[derive(Clone, Default)]
pub struct Catalog {
    relations: BTreeMap<Name, Relation>,
}

#[derive(Clone)]
enum Relation {
    Table(Arc<Snapshot>),
    MaterializedView(Arc<Snapshot>, Option<Bucket>),
    Other(Arc<dyn TableProvider>),
    Unavailable,
}

impl Catalog {
    pub fn add_table(&mut self, name: Name, snapshot: Snapshot) {
        self.relations.insert(name, Relation::Table(Arc::new(snapshot)));
    }

    pub fn add_materialized_view(
        &mut self,
        name: Name,
        snapshot: Snapshot,
        bucket: Option<Bucket>,
    ) {
        self.relations.insert(name, Relation::MaterializedView(Arc::new(snapshot), bucket));
    }

    pub fn add_view(&mut self, name: Name, plan: LogicalPlan, sql: String) {
        self.relations.insert(name, Relation::Other(Arc::new(ViewTable::new(plan, Some(sql)))));
    }

    /// A plain view that reads columns which the lake does not have yet.
    pub fn add_unavailable(&mut self, name: Name) {
        self.relations.insert(name, Relation::Unavailable);
    }

    pub(crate) fn add_file(&mut self, name: Name, file: FileTable) {
        self.relations.insert(name, Relation::Other(file.into_provider()));
    }

    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.relations.keys()
    }

    /// The hidden columns that a relation has among those `named`.
    pub(crate) fn exposed<'a>(&self, name: &Name, named: &[&'a str]) -> Vec<&'a str> {
        let Some(Relation::Table(snapshot)) = self.relations.get(name) else { return Vec::new() };
        named
            .iter()
            .copied()
            .filter(|column| snapshot.spec.schema.index_of(column).is_ok())
            .collect()
    }

    /// A table shows only the hidden columns that are `named`.
    pub(crate) fn provider(&self, name: &Name, named: &[&str]) -> Option<Arc<dyn TableProvider>> {
        Some(match self.relations.get(name)? {
            Relation::Table(snapshot) => {
                let is_visible =
                    |column: &str| !hidden::ALL.contains(&column) || named.contains(&column);
                Arc::new(StoredTable::new(name.clone(), snapshot.clone(), is_visible))
            }
            Relation::MaterializedView(snapshot, bucket) => {
                let mut table = StoredTable::new(name.clone(), snapshot.clone(), |_| true);
                table.bucket = *bucket;
                Arc::new(table)
            }
            Relation::Other(provider) => provider.clone(),
            Relation::Unavailable => return None,
        })
    }
}
