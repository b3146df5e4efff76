//! `generate_series` and `range` in FROM, which know only nanoseconds and give dates no zone.

use std::sync::Arc;

use datafusion::catalog::{TableFunctionArgs, TableFunctionImpl, TableProvider};
use datafusion::common::{Result, ScalarValue, plan_datafusion_err};
use datafusion::logical_expr::{Expr, lit};
use penstock_timeline::Zone;

#[derive(Debug)]
pub(super) struct Series {
    pub stock: Arc<dyn TableFunctionImpl>,
    pub zone: Zone,
}

impl TableFunctionImpl for Series {
    fn call_with_args(&self, call: TableFunctionArgs) -> Result<Arc<dyn TableProvider>> {
        let in_nanoseconds = |argument: &Expr| {
            let micros = match argument.as_literal() {
                Some(ScalarValue::TimestampMicrosecond(Some(micros), _)) => *micros,
                Some(ScalarValue::Date32(Some(date))) => self.zone.day_start(*date),
                _ => return Ok(argument.clone()),
            };
            let nanos = micros.checked_mul(1000).ok_or_else(|| {
                plan_datafusion_err!("a series must lie within the years 1678 to 2261")
            })?;
            Ok(lit(ScalarValue::TimestampNanosecond(
                Some(nanos),
                Some(self.zone.to_string().into()),
            )))
        };
        let arguments = call.exprs().iter().map(in_nanoseconds).collect::<Result<Vec<_>>>()?;
        self.stock.call_with_args(TableFunctionArgs::new(&arguments, call.session()))
    }
}
