use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::common::Result;
use datafusion::common::tree_node::Transformed;
use datafusion::datasource::{ViewTable, provider_as_source};
use datafusion::logical_expr::{Expr, LogicalPlan, LogicalPlanBuilder, TableScan};
use penstock_project::{Name, hidden};
use penstock_store::Pinned;
use penstock_timeline::Bucket;

use crate::{FileTable, StoredTable, fence};

/// The relations that a query can name, each pinned to one snapshot.
#[derive(Clone, Default)]
pub struct Catalog {
    relations: BTreeMap<Name, Relation>,
}

#[derive(Clone)]
enum Relation {
    Table(Pinned),
    /// Only the rows that meet a condition on unqualified columns.
    Filtered(Box<Relation>, Expr),
    Other(Arc<dyn TableProvider>),
    /// Why, and what to do.
    Unavailable(&'static str, &'static str),
}

impl Catalog {
    pub fn add_table(&mut self, name: Name, pinned: Pinned) {
        self.relations.insert(name, Relation::Table(pinned));
    }

    /// Its `_live` has the columns that it is `declared` with, which may not be stored yet.
    pub fn add_materialized_view(
        &mut self,
        name: Name,
        pinned: Pinned,
        declared: &Schema,
        bucket: Option<Bucket>,
    ) {
        let stored = &*pinned.snapshot.spec.schema;
        for (known_as, schema, is_live) in
            [(name.clone(), stored, false), (name.live(), declared, true)]
        {
            let mut table = StoredTable::new(name.clone(), pinned.clone(), schema, |_| true);
            (table.is_view, table.is_live, table.bucket) = (true, is_live, bucket);
            self.relations.insert(known_as, Relation::Other(Arc::new(table)));
        }
    }

    /// Its `_live` reads every materialized view live.
    pub fn add_view(&mut self, name: Name, plan: LogicalPlan, sql: String) -> Result<()> {
        let live = plan.clone().transform_up_with_subqueries(|node| {
            if let LogicalPlan::TableScan(scan) = &node
                && let Some(mut table) = StoredTable::of_scan(scan).filter(|table| table.is_view)
            {
                table.is_live = true;
                let source = provider_as_source(Arc::new(table));
                return Ok(Transformed::yes(LogicalPlan::TableScan(TableScan {
                    source,
                    ..scan.clone()
                })));
            }
            Ok(Transformed::no(node))
        })?;
        for (name, plan) in [(name.live(), live.data), (name, plan)] {
            self.relations
                .insert(name, Relation::Other(Arc::new(ViewTable::new(plan, Some(sql.clone())))));
        }
        Ok(())
    }

    /// A plain view that reads columns which the lake does not have yet.
    pub fn add_unavailable(&mut self, name: Name) {
        let help = "apply the changed definitions with `penstock run`";
        let relation = Relation::Unavailable("reads columns that are not stored yet", help);
        self.relations.extend([name.live(), name].map(|name| (name, relation.clone())));
    }

    /// A script step is too slow to run within a query.
    pub fn withhold_live(&mut self, name: &Name) {
        let (why, help) =
            ("does not exist: a script step has no live view", "read the view itself");
        self.relations.insert(name.live(), Relation::Unavailable(why, help));
    }

    pub(crate) fn unavailable(&self, name: &Name) -> Option<(&'static str, &'static str)> {
        match self.relations.get(name)? {
            Relation::Unavailable(why, help) => Some((why, help)),
            _ => None,
        }
    }

    pub(crate) fn add_file(&mut self, name: Name, file: FileTable) {
        self.relations.insert(name, Relation::Other(file.into_provider()));
    }

    pub fn names(&self) -> impl Iterator<Item = &Name> {
        self.relations.keys()
    }

    pub fn has(&self, name: &Name) -> bool {
        self.relations.contains_key(name)
    }

    pub fn remove(&mut self, name: &Name) {
        self.relations.remove(name);
    }

    /// `condition` has unqualified columns, none of them hidden.
    pub fn restrict(&mut self, name: &Name, condition: Expr) {
        let restricted =
            self.relations.remove(name).map(|it| Relation::Filtered(it.into(), condition));
        self.relations.extend(restricted.map(|it| (name.clone(), it)));
    }

    /// What `SELECT *` gives, unless the relation is unavailable.
    pub fn schema(&self, name: &Name) -> Option<SchemaRef> {
        Some(self.provider(name, &[])?.schema())
    }

    /// The hidden columns that a relation has among those `named`.
    pub(crate) fn exposed<'a>(&self, name: &Name, named: &[&'a str]) -> Vec<&'a str> {
        let relation = self.relations.get(name).map(|it| match it {
            Relation::Filtered(inner, _) => inner,
            other => other,
        });
        let Some(Relation::Table(Pinned { snapshot, .. })) = relation else { return Vec::new() };
        named
            .iter()
            .copied()
            .filter(|column| snapshot.spec.schema.index_of(column).is_ok())
            .collect()
    }

    /// A table shows only the hidden columns that are `named`.
    pub(crate) fn provider(&self, name: &Name, named: &[&str]) -> Option<Arc<dyn TableProvider>> {
        self.relations.get(name)?.provider(name, named)
    }
}

impl Relation {
    fn provider(&self, name: &Name, named: &[&str]) -> Option<Arc<dyn TableProvider>> {
        Some(match self {
            Relation::Table(pinned) => {
                let is_visible =
                    |column: &str| !hidden::ALL.contains(&column) || named.contains(&column);
                let schema = &pinned.snapshot.spec.schema;
                Arc::new(StoredTable::new(name.clone(), pinned.clone(), schema, is_visible))
            }
            Relation::Filtered(inner, condition) => {
                let source = provider_as_source(inner.provider(name, named)?);
                let rows = LogicalPlanBuilder::scan(name.name.as_str(), source, None);
                let plan =
                    rows.and_then(|it| fence::around(it.filter(condition.clone())?)?.build());
                Arc::new(ViewTable::new(plan.ok()?, None))
            }
            Relation::Other(provider) => provider.clone(),
            Relation::Unavailable(..) => return None,
        })
    }
}
