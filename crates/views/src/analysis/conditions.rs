//! Carries a bound from one column to another through conditions such as `b.ts <= a.ts + x`.

use datafusion::common::DFSchema;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::logical_expr::{Expr, Operator};
use penstock_timeline::{Step, TimeMap};

use super::{Bound, Demand, Lineage, history};

/// In every row that passes, the column `to` is no earlier, or no later, than `steps` from `from`.
pub(super) struct Comparison {
    pub from: usize,
    pub to: usize,
    steps: Vec<Step>,
    no_earlier: bool,
    no_later: bool,
}

impl Comparison {
    /// What the AND-ed parts of `condition` say about its columns, in both directions.
    pub fn all(lineage: &Lineage, condition: &Expr, schema: &DFSchema) -> Vec<Comparison> {
        let mut comparisons = Vec::new();
        let mut add = |left: &Expr, operator: Operator, right: &Expr| {
            let (at_least, at_most) = match operator {
                Operator::Eq => (true, true),
                Operator::Gt | Operator::GtEq => (true, false),
                Operator::Lt | Operator::LtEq => (false, true),
                _ => return,
            };
            let (Some(left), Some(right)) =
                (lineage.column(left, schema), lineage.column(right, schema))
            else {
                return;
            };
            let directions =
                [(&right, &left, at_least, at_most), (&left, &right, at_most, at_least)];
            comparisons.extend(directions.map(
                |((from, to_from), (to, to_to), no_earlier, no_later)| {
                    let steps = [&Step::reverse(to_from)[..], to_to].concat();
                    Comparison { from: *from, to: *to, steps, no_earlier, no_later }
                },
            ));
        };
        for part in split_conjunction(condition) {
            // What is valid at a time depends on no change after it; see `history`.
            if let Some((time, end)) = history::before_end(lineage, part) {
                add(end, Operator::LtEq, time);
                continue;
            }
            match part {
                Expr::BinaryExpr(it) => add(&it.left, it.op, &it.right),
                Expr::Between(it) if !it.negated => {
                    add(&it.expr, Operator::GtEq, &it.low);
                    add(&it.expr, Operator::LtEq, &it.high);
                }
                _ => {}
            }
        }
        comparisons
    }

    pub fn equates(&self, columns: [usize; 2]) -> bool {
        [self.from, self.to] == columns && self.steps.is_empty() && self.no_earlier && self.no_later
    }
}

/// Adds the bounds that follow from `comparisons`, until no more do.
pub(super) fn derive(mut demand: Demand, comparisons: &[Comparison]) -> Demand {
    let news = |demand: &Demand, comparison: &Comparison| {
        let TimeMap { earliest, latest } = demand.map_of(comparison.from).then(&comparison.steps);
        let known = demand.map_of(comparison.to);
        let map = TimeMap {
            earliest: earliest.filter(|_| comparison.no_earlier && known.earliest.is_none()),
            latest: latest.filter(|_| comparison.no_later && known.latest.is_none()),
        };
        (!map.is_unknown()).then(|| Bound::new(comparison.to, map))
    };
    while let Some(bound) = comparisons.iter().find_map(|comparison| news(&demand, comparison)) {
        demand.bounds.push(bound);
    }
    demand
}
