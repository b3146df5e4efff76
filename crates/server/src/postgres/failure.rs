//! Errors and notices, with their SQLSTATE.

use std::fmt::{self, Display};

use anyhow::Error;
use penstock_engine::Fault;
use penstock_project::Diagnostic;

use super::messages::texts;

/// An error of the protocol or the session, which the engine knows nothing of.
#[derive(Debug)]
struct Coded(&'static str, String);

impl Display for Coded {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.1)
    }
}

impl std::error::Error for Coded {}

pub(super) const PROTOCOL_VIOLATION: &str = "08P01";
pub(super) const UNSUPPORTED: &str = "0A000";
pub(super) const TOO_LARGE: &str = "54000";

pub(super) fn coded(state: &'static str, message: impl Display) -> Error {
    Coded(state, format!("{message:#}")).into()
}

fn state(error: &Error) -> &'static str {
    if let Some(Coded(state, _)) = error.downcast_ref() {
        return state;
    }
    match Fault::of(error) {
        Fault::Syntax => "42601",
        Fault::UnknownRelation => "42P01",
        Fault::UnknownColumn => "42703",
        Fault::UnknownFunction => "42883",
        Fault::NotAQuery => "25006",
        Fault::DivisionByZero => "22012",
        Fault::BadValue => "22P02",
        Fault::OutOfRange => "22003",
        Fault::Unauthenticated => "28000",
        Fault::Forbidden => "42501",
        Fault::Busy => "53300",
        Fault::OutOfMemory => "53200",
        Fault::ScanLimit => "53400",
        Fault::Timeout | Fault::Cancelled => "57014",
        Fault::Storage => "58030",
        Fault::BadReport | Fault::Other if error.is::<Diagnostic>() => "42000",
        Fault::BadReport | Fault::Other => "22000",
    }
}

/// The body of an ErrorResponse or a NoticeResponse.
pub(super) fn report(severity: &str, error: &Error) -> Vec<u8> {
    let diagnostic = error.downcast_ref::<Diagnostic>();
    let message = diagnostic.map_or_else(|| format!("{error:#}"), |it| it.message().into());
    let fields = [
        format!("S{severity}"),
        format!("V{severity}"),
        format!("C{}", state(error)),
        format!("M{message}"),
    ];
    let hint = diagnostic.and_then(|it| Some(format!("H{}", it.hint()?)));
    let position = diagnostic.and_then(|it| Some(format!("P{}", it.position()? + 1)));
    texts(fields.into_iter().chain(hint).chain(position).chain([String::new()]))
}
