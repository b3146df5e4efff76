//! Integer `+`, `-` and `*` that fail on overflow, where DataFusion's wrap around.

use std::sync::LazyLock;

use arrow::compute::kernels::numeric;
use arrow::datatypes::DataType;
use datafusion::common::Result;
use datafusion::logical_expr::{
    BinaryExpr, ColumnarValue, Expr, Operator, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl,
    Signature, Volatility,
};
use datafusion::physical_expr_common::datum::apply;

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct CheckedArithmetic(Operator);

impl CheckedArithmetic {
    /// The call that stands in for `operation`, whose operands are integers of one type.
    pub fn replacing(operation: &BinaryExpr) -> Option<Expr> {
        let operands = || vec![*operation.left.clone(), *operation.right.clone()];
        matches!(operation.op, Operator::Plus | Operator::Minus | Operator::Multiply)
            .then(|| ScalarUDF::from(CheckedArithmetic(operation.op)).call(operands()))
    }
}

impl ScalarUDFImpl for CheckedArithmetic {
    fn name(&self) -> &str {
        match self.0 {
            Operator::Plus => "checked_add",
            Operator::Minus => "checked_subtract",
            _ => "checked_multiply",
        }
    }

    fn signature(&self) -> &Signature {
        static SIGNATURE: LazyLock<Signature> =
            LazyLock::new(|| Signature::any(2, Volatility::Immutable));
        &SIGNATURE
    }

    fn return_type(&self, types: &[DataType]) -> Result<DataType> {
        Ok(types[0].clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let kernel = match self.0 {
            Operator::Plus => numeric::add,
            Operator::Minus => numeric::sub,
            _ => numeric::mul,
        };
        apply(&call.args[0], &call.args[1], kernel)
    }
}
