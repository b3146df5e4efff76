//! DataFusion's physical filter pushdown finds columns by name. Where a join gives two columns of
//! one name, it can move a filter to the wrong side, which loses rows.

use std::collections::HashSet;
use std::sync::Arc;

use datafusion::common::Result;
use datafusion::common::config::ConfigOptions;
use datafusion::common::tree_node::{Transformed, TreeNode, TreeNodeRecursion};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::physical_optimizer::optimizer::PhysicalOptimizer;
use datafusion::physical_plan::ExecutionPlan;

type Rule = Arc<dyn PhysicalOptimizerRule + Send + Sync>;

pub(crate) fn physical_rules() -> Vec<Rule> {
    let guard = |rule: Rule| match rule.name().starts_with("FilterPushdown") {
        true => Arc::new(WhereNamesAreUnique(rule)),
        false => rule,
    };
    PhysicalOptimizer::new().rules.into_iter().map(guard).collect()
}

/// Applies a rule to the parts of a plan in which no operator repeats a name.
#[derive(Debug)]
struct WhereNamesAreUnique(Rule);

impl PhysicalOptimizerRule for WhereNamesAreUnique {
    fn optimize(
        &self,
        plan: Arc<dyn ExecutionPlan>,
        config: &ConfigOptions,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        let repeats_name = |node: &Arc<dyn ExecutionPlan>| {
            let (schema, mut names) = (node.schema(), HashSet::new());
            Ok(!schema.fields().iter().all(|field| names.insert(field.name().clone())))
        };
        let optimized = plan.transform_down(|node| match node.exists(repeats_name)? {
            true => Ok(Transformed::no(node)),
            false => {
                Ok(Transformed::new(self.0.optimize(node, config)?, true, TreeNodeRecursion::Jump))
            }
        });
        Ok(optimized?.data)
    }

    fn name(&self) -> &str {
        self.0.name()
    }

    fn schema_check(&self) -> bool {
        self.0.schema_check()
    }
}
