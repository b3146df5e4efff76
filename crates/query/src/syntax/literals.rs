//! Number literals with more digits than a double holds.

use std::ops::ControlFlow;

use arrow::datatypes::DECIMAL128_MAX_PRECISION;
use datafusion::sql::sqlparser::ast::{
    CastKind, DataType, ExactNumberInfo, Expr, Value, ValueWithSpan, VisitMut,
    visit_expressions_mut,
};

/// The precision and scale of a DECIMAL that holds plain `digits`, such as `-19.99`.
pub(crate) fn decimal_size(digits: &str) -> Option<(u8, u8)> {
    let digits = digits.trim_start_matches('-');
    let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
    let precision = u8::try_from(whole.len() + fraction.len()).ok()?;
    let is_plain = whole.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit());
    (is_plain && precision <= DECIMAL128_MAX_PRECISION).then_some((precision, fraction.len() as u8))
}

/// DataFusion reads every fraction, and every integer past 64 bits, as a double. Those that a
/// double would change become DECIMAL.
pub(crate) fn keep_digits(syntax: &mut impl VisitMut) {
    let _ = visit_expressions_mut(syntax, |expr| {
        if let Expr::Value(ValueWithSpan { value: Value::Number(digits, _), .. }) = expr
            && let Some((precision, scale)) = decimal_size(digits)
            && digits.parse::<u64>().is_err()
            && digits
                .parse::<f64>()
                .is_ok_and(|it| significant(&it.to_string()) != significant(digits))
        {
            *expr = Expr::Cast {
                kind: CastKind::Cast,
                expr: Box::new(Expr::value(Value::SingleQuotedString(digits.clone()))),
                data_type: DataType::Decimal(ExactNumberInfo::PrecisionAndScale(
                    precision.into(),
                    scale.into(),
                )),
                format: None,
            };
        }
        ControlFlow::<()>::Continue(())
    });
}

fn significant(digits: &str) -> &str {
    digits.trim_matches(['0', '.'])
}
