//! Why a query failed, in terms that each protocol has a code for.

use std::fmt::{self, Display};

use penstock_project::Diagnostic;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Syntax,
    UnknownRelation,
    UnknownColumn,
    UnknownFunction,
    /// The statement would write.
    NotAQuery,
    DivisionByZero,
    /// Text that is not a value of the type.
    BadValue,
    OutOfRange,
    /// A report that makes no sense.
    BadReport,
    Unauthenticated,
    Forbidden,
    /// The queue is full.
    Busy,
    OutOfMemory,
    ScanLimit,
    Timeout,
    Cancelled,
    Storage,
    Other,
}

/// DataFusion and Arrow tell these apart only by their words.
const PHRASES: [(&str, Fault); 11] = [
    ("syntax error", Fault::Syntax),
    ("unknown table", Fault::UnknownRelation),
    ("unknown column", Fault::UnknownColumn),
    ("Invalid function", Fault::UnknownFunction),
    ("only a query is allowed", Fault::NotAQuery),
    ("Divide by zero", Fault::DivisionByZero),
    ("Cannot cast string", Fault::BadValue),
    ("Error parsing", Fault::BadValue),
    ("Can't cast value", Fault::OutOfRange),
    ("verflow", Fault::OutOfRange),
    ("is too large", Fault::OutOfRange),
];

#[derive(Debug)]
struct Known(Fault, String);

impl Display for Known {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.1)
    }
}

impl std::error::Error for Known {}

impl Fault {
    pub fn error(self, message: impl Display) -> anyhow::Error {
        Known(self, message.to_string()).into()
    }

    pub fn of(error: &anyhow::Error) -> Fault {
        if let Some(Known(fault, _)) = error.downcast_ref() {
            return *fault;
        }
        let text = error
            .downcast_ref::<Diagnostic>()
            .map_or_else(|| error.to_string(), |it| it.message().into());
        PHRASES.iter().find(|it| text.contains(it.0)).map_or(Fault::Other, |it| it.1)
    }
}
