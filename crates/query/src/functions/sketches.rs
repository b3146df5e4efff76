//! Distinct counts that can be stored and merged: HyperLogLog sketches in the Apache DataSketches
//! format, under the names that Spark gives them.

use std::collections::VecDeque;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, Int64Array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, FieldRef, Float64Type, Int64Type};
use datafusion::common::{DataFusionError, Result, ScalarValue, exec_datafusion_err, plan_err};
use datafusion::execution::{FunctionRegistry, SessionState};
use datafusion::logical_expr::function::{AccumulatorArgs, StateFieldsArgs};
use datafusion::logical_expr::{
    Accumulator, AggregateUDFImpl, ColumnarValue, Signature, Volatility, create_udf,
};
use datafusion::physical_plan::expressions::Literal;
use datasketches::hash::value::{canonical_float, raw_bytes};
use datasketches::hll::{HllSketch, HllType, HllUnion};

use super::map_values;

/// 4,096 registers: a standard error of 1.6%.
const DEFAULT_PRECISION: u8 = 12;

pub(super) fn register(registry: &mut SessionState) -> Result<()> {
    for merges in [false, true] {
        let signature = Signature::user_defined(Volatility::Immutable);
        registry.register_udaf(Arc::new(Sketching { merges, signature }.into()))?;
    }
    let estimate = |arguments: &[ColumnarValue]| {
        map_values(&arguments[0], |sketches| {
            // Unlike the library's first choice, this one does not depend on the order of the rows.
            let count = |bytes| read(bytes).map(|it| it.composite_estimate().round() as i64);
            let counts = sketches.as_binary::<i32>().iter().map(|it| it.map(count).transpose());
            Ok(Arc::new(counts.collect::<Result<Int64Array>>()?))
        })
    };
    let (takes, gives) = (vec![DataType::Binary], DataType::Int64);
    let estimate =
        create_udf("hll_sketch_estimate", takes, gives, Volatility::Immutable, Arc::new(estimate));
    registry.register_udf(estimate.into()).map(drop)
}

fn read(bytes: &[u8]) -> Result<HllSketch> {
    HllSketch::deserialize(bytes)
        .map_err(|why| exec_datafusion_err!("a value is not an HLL sketch: {why}"))
}

fn failure(error: impl std::fmt::Display) -> DataFusionError {
    exec_datafusion_err!("{error}")
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Sketching {
    /// Its argument is sketches, not values.
    merges: bool,
    signature: Signature,
}

impl AggregateUDFImpl for Sketching {
    fn name(&self) -> &str {
        if self.merges { "hll_union_agg" } else { "hll_sketch_agg" }
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn coerce_types(&self, given: &[DataType]) -> Result<Vec<DataType>> {
        match given {
            [sketch] if self.merges && (sketch.is_binary() || sketch.is_null()) => {
                Ok(vec![DataType::Binary])
            }
            _ if self.merges => plan_err!("hll_union_agg takes one sketch"),
            [value] if !value.is_nested() => Ok(given.into()),
            [value, bits] if !value.is_nested() && bits.is_integer() => {
                Ok(vec![value.clone(), DataType::Int64])
            }
            _ => plan_err!(
                "hll_sketch_agg takes a value that is not nested, and an optional precision"
            ),
        }
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(DataType::Binary)
    }

    fn state_fields(&self, call: StateFieldsArgs) -> Result<Vec<FieldRef>> {
        Ok(vec![Field::new(format!("{}[sketch]", call.name), DataType::Binary, true).into()])
    }

    fn accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(self.empty(&call)?))
    }

    fn create_sliding_accumulator(&self, call: AccumulatorArgs) -> Result<Box<dyn Accumulator>> {
        Ok(Box::new(Sliding { empty: self.empty(&call)?, frame: VecDeque::new() }))
    }
}

impl Sketching {
    fn empty(&self, call: &AccumulatorArgs) -> Result<Sketch> {
        let precision =
            match call.exprs.get(1).map(|it| it.downcast_ref::<Literal>().map(Literal::value)) {
                None => DEFAULT_PRECISION,
                Some(Some(&ScalarValue::Int64(Some(bits @ 4..=21)))) => bits as u8,
                Some(_) => {
                    return plan_err!("the precision of hll_sketch_agg is a constant from 4 to 21");
                }
            };
        let union =
            (!self.merges).then(|| HllUnion::new(precision)).transpose().map_err(failure)?;
        Ok(Sketch { union, merges: self.merges })
    }
}

/// Nothing can be taken out of a sketch, so each frame of a window is sketched anew.
#[derive(Debug)]
struct Sliding {
    empty: Sketch,
    frame: VecDeque<ArrayRef>,
}

impl Accumulator for Sliding {
    fn update_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        self.frame.push_back(arguments[0].clone());
        Ok(())
    }

    fn retract_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        let mut leaving = arguments[0].len();
        while let Some(first) = self.frame.pop_front_if(|it| it.len() <= leaving) {
            leaving -= first.len();
        }
        self.frame
            .iter_mut()
            .take(1)
            .for_each(|first| *first = first.slice(leaving, first.len() - leaving));
        Ok(())
    }

    fn supports_retract_batch(&self) -> bool {
        true
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        let mut sketch = self.empty.clone();
        self.frame.iter().try_for_each(|rows| sketch.update_batch(std::slice::from_ref(rows)))?;
        sketch.evaluate()
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.evaluate()?])
    }

    fn merge_batch(&mut self, _: &[ArrayRef]) -> Result<()> {
        Err(failure("a window's frames are not merged"))
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.frame.capacity() * size_of::<ArrayRef>()
    }
}

#[derive(Clone, Debug)]
struct Sketch {
    /// When merging, it takes its precision from the first sketch.
    union: Option<HllUnion>,
    merges: bool,
}

impl Accumulator for Sketch {
    fn update_batch(&mut self, arguments: &[ArrayRef]) -> Result<()> {
        let Some(union) = self.union.as_mut().filter(|_| !self.merges) else {
            return self.merge_batch(arguments);
        };
        // Values are hashed as the library's other languages hash them, which skip empty text.
        let values = &arguments[0];
        match values.data_type() {
            kind if kind.is_floating() => {
                let floats = cast(values, &DataType::Float64)?;
                let floats = floats.as_primitive::<Float64Type>().iter().flatten();
                floats.for_each(|it| union.update_value(canonical_float::from_f64(it)));
            }
            kind if kind.is_signed_integer()
                || kind.is_temporal()
                || *kind == DataType::Boolean =>
            {
                let numbers = cast(values, &DataType::Int64)?;
                numbers
                    .as_primitive::<Int64Type>()
                    .iter()
                    .flatten()
                    .for_each(|it| union.update_value(it));
            }
            kind => {
                let text = if kind.is_binary() {
                    values.clone()
                } else {
                    cast(values, &DataType::Utf8View)?
                };
                let bytes = cast(&text, &DataType::BinaryView)?;
                let bytes = bytes.as_binary_view().iter().flatten().filter(|it| !it.is_empty());
                bytes.for_each(|it| union.update_value(raw_bytes::from_slice(it)));
            }
        }
        Ok(())
    }

    fn merge_batch(&mut self, states: &[ArrayRef]) -> Result<()> {
        for bytes in states[0].as_binary::<i32>().iter().flatten() {
            let sketch = read(bytes)?;
            let union = self.union.take().map_or_else(|| HllUnion::new(sketch.lg_config_k()), Ok);
            self.union.insert(union.map_err(failure)?).update(&sketch);
        }
        Ok(())
    }

    fn state(&mut self) -> Result<Vec<ScalarValue>> {
        Ok(vec![self.evaluate()?])
    }

    fn evaluate(&mut self) -> Result<ScalarValue> {
        Ok(ScalarValue::Binary(self.union.as_ref().map(|it| it.serialize(HllType::Hll4))))
    }

    fn size(&self) -> usize {
        size_of::<Self>() + self.union.as_ref().map_or(0, HllUnion::estimated_size)
    }
}
