//! A `sum` that fails on integer overflow, where DataFusion's wraps around.
//!
//! Integers are added in 128 bits and narrowed at the end, so the outcome does not depend on the
//! order of the rows. The adding itself is the stock function's, on DECIMAL(38, 0).

use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, BooleanArray};
use arrow::compute::{CastOptions, cast, cast_with_options};
use arrow::datatypes::{DataType, Decimal128Type, Field, FieldRef, Int64Type};
use datafusion::common::{Result, ScalarValue, exec_datafusion_err};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::utils::AggregateOrderSensitivity;
use datafusion::logical_expr::{
    Accumulator, AggregateUDF, AggregateUDFImpl, Documentation, EmitTo, GroupsAccumulator,
    ReversedUDAF, Signature,
};

const WIDE: DataType = DataType::Decimal128(38, 0);

#[derive(Debug, PartialEq, Eq, Hash)]
pub(super) struct CheckedSum(Arc<AggregateUDF>);

impl CheckedSum {
    pub fn replacing(stock: Arc<AggregateUDF>) -> Arc<AggregateUDF> {
        Arc::new(CheckedSum(stock).into())
    }
}

fn widened(field: FieldRef) -> FieldRef {
    if field.data_type().is_integer() {
        Arc::new(Field::new(field.name(), WIDE, true))
    } else {
        field
    }
}

/// Makes the stock accumulator, on wide numbers if the sum is of integers.
fn checked<A>(
    call: AccumulatorArgs,
    make: impl FnOnce(AccumulatorArgs) -> Result<A>,
    wrap: impl FnOnce(Narrowing<A>) -> A,
) -> Result<A> {
    let result = call.return_field.data_type().clone();
    let wide = make(AccumulatorArgs { return_field: widened(call.return_field), ..call })?;
    Ok(if result.is_integer() { wrap(Narrowing { wide, result }) } else { wide })
}

impl AggregateUDFImpl for CheckedSum {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn documentation(&self) -> Option<&Documentation> {
        self.0.documentation()
    }

    fn signature(&self) -> &Signature {
        self.0.signature()
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        self.0.return_type(types)
    }

    fn state_fields(&self, call: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        self.0.state_fields(StateFieldsArgs { return_field: widened(call.return_field), ..call })
    }

    fn accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        checked(call, |call| self.0.accumulator(call), |it| Box::new(it))
    }

    fn create_sliding_accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        checked(call, |call| self.0.create_sliding_accumulator(call), |it| Box::new(it))
    }

    fn groups_accumulator_supported(&self, call: AccumulatorArgs) -> bool {
        self.0.groups_accumulator_supported(call)
    }

    fn create_groups_accumulator(
        &self,
        call: AccumulatorArgs,
    ) -> Result<Box<dyn GroupsAccumulator>> {
        checked(call, |call| self.0.create_groups_accumulator(call), |it| Box::new(it))
    }

    fn reverse_expr(&self) -> ReversedUDAF {
        ReversedUDAF::Identical
    }

    fn order_sensitivity(&self) -> AggregateOrderSensitivity {
        AggregateOrderSensitivity::Insensitive
    }
}

#[derive(Debug)]
struct Narrowing<A> {
    wide: A,
    result: DataType,
}

fn widen(values: &[ArrayRef]) -> Result<[ArrayRef; 1]> {
    Ok([match values[0].as_primitive_opt::<Int64Type>() {
        Some(integers) => {
            Arc::new(integers.unary::<_, Decimal128Type>(i128::from).with_data_type(WIDE))
        }
        None => cast(&values[0], &WIDE)?,
    }])
}

fn narrow(sums: &ArrayRef, result: &DataType) -> Result<ArrayRef> {
    let overflow = || {
        exec_datafusion_err!(
            "a sum overflows BIGINT; cast its argument to DECIMAL(38, 0) or DOUBLE"
        )
    };
    if *result == DataType::Int64 {
        let narrowed =
            sums.as_primitive::<Decimal128Type>().try_unary::<_, Int64Type, _>(i64::try_from);
        return Ok(Arc::new(narrowed.map_err(|_| overflow())?));
    }
    cast_with_options(sums, result, &CastOptions { safe: false, ..CastOptions::default() })
        .map_err(|_| overflow())
}

impl Accumulator for Narrowing<Box<dyn Accumulator>> {
    fn update_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.wide.update_batch(&widen(values)?)
    }

    fn retract_batch(&mut self, values: &[ArrayRef]) -> Result<()> {
        self.wide.retract_batch(&widen(values)?)
    }

    fn supports_retract_batch(&self) -> bool {
        self.wide.supports_retract_batch()
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        ScalarValue::try_from_array(&narrow(&self.wide.evaluate()?.to_array()?, &self.result)?, 0)
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        self.wide.state()
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        self.wide.merge_batch(states)
    }

    fn size(&self) -> usize {
        self.wide.size()
    }
}

impl GroupsAccumulator for Narrowing<Box<dyn GroupsAccumulator>> {
    fn update_batch(
        &mut self,
        values: &[ArrayRef],
        groups: &[usize],
        filter: Option<&BooleanArray>,
        total: usize,
    ) -> Result<()> {
        self.wide.update_batch(&widen(values)?, groups, filter, total)
    }

    fn convert_to_state(
        &self,
        values: &[ArrayRef],
        filter: Option<&BooleanArray>,
    ) -> Result<Vec<ArrayRef>> {
        self.wide.convert_to_state(&widen(values)?, filter)
    }

    fn evaluate(&mut self, emit: EmitTo) -> Result<ArrayRef> {
        narrow(&self.wide.evaluate(emit)?, &self.result)
    }

    fn state(&mut self, emit: EmitTo) -> Result<Vec<ArrayRef>> {
        self.wide.state(emit)
    }

    fn merge_batch(&mut self, states: &[ArrayRef], groups: &[usize], total: usize) -> Result<()> {
        self.wide.merge_batch(states, groups, total)
    }

    fn size(&self) -> usize {
        self.wide.size()
    }
}
