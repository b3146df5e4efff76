use std::fmt::Display;

use axum::Json;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use penstock_engine::Fault;
use penstock_wire::Refused;
use serde_json::json;

/// An error, answered as `{"error", "code"}`.
pub(crate) struct Failure {
    code: Code,
    pub message: String,
}

#[derive(Clone, Copy)]
pub(crate) enum Code {
    Invalid,
    QueryFailed,
    Unauthorized,
    Forbidden,
    NotFound,
    WrongMethod,
    NotAcceptable,
    SlowBody,
    KeyReused,
    TooLarge,
    UnknownEncoding,
    MemoryFull,
    DiskFull,
    TooManyQueries,
    Internal,
    Unavailable,
    Timeout,
}

impl Code {
    fn meaning(self) -> (&'static str, StatusCode) {
        match self {
            Code::Invalid => ("invalid", StatusCode::BAD_REQUEST),
            Code::QueryFailed => ("query_failed", StatusCode::BAD_REQUEST),
            Code::Unauthorized => ("unauthorized", StatusCode::UNAUTHORIZED),
            Code::Forbidden => ("forbidden", StatusCode::FORBIDDEN),
            Code::NotFound => ("not_found", StatusCode::NOT_FOUND),
            Code::WrongMethod => ("wrong_method", StatusCode::METHOD_NOT_ALLOWED),
            Code::NotAcceptable => ("not_acceptable", StatusCode::NOT_ACCEPTABLE),
            Code::SlowBody => ("slow_body", StatusCode::REQUEST_TIMEOUT),
            Code::KeyReused => ("key_reused", StatusCode::CONFLICT),
            Code::TooLarge => ("too_large", StatusCode::PAYLOAD_TOO_LARGE),
            Code::UnknownEncoding => ("unknown_encoding", StatusCode::UNSUPPORTED_MEDIA_TYPE),
            Code::MemoryFull => ("memory_full", StatusCode::TOO_MANY_REQUESTS),
            Code::DiskFull => ("disk_full", StatusCode::TOO_MANY_REQUESTS),
            Code::TooManyQueries => ("too_many_queries", StatusCode::TOO_MANY_REQUESTS),
            Code::Internal => ("internal", StatusCode::INTERNAL_SERVER_ERROR),
            Code::Unavailable => ("unavailable", StatusCode::SERVICE_UNAVAILABLE),
            Code::Timeout => ("timeout", StatusCode::GATEWAY_TIMEOUT),
        }
    }

    /// Among those that a request with events can get.
    pub fn named(name: &str) -> Option<Code> {
        use Code::*;
        [Invalid, NotFound, KeyReused, TooLarge, MemoryFull, DiskFull]
            .into_iter()
            .find(|it| it.name() == name)
    }

    pub fn name(self) -> &'static str {
        self.meaning().0
    }
}

impl Failure {
    pub fn new(code: Code, message: impl Display) -> Self {
        Failure { code, message: format!("{message:#}") }
    }

    pub fn of_parcel(self, parcel: usize) -> Refused {
        let (code, status) = self.code.meaning();
        Refused { parcel, status: status.as_u16(), code: code.into(), error: self.message }
    }

    /// It suggests no other name.
    pub fn unknown_table(table: &str) -> Self {
        Failure::new(Code::NotFound, format!("unknown table `{table}`"))
    }

    pub fn internal(error: impl Display) -> Self {
        tracing::error!("a request failed: {error:#}");
        Failure::new(Code::Internal, error)
    }
}

/// Of a query, or of the check of its caller.
impl From<anyhow::Error> for Failure {
    fn from(error: anyhow::Error) -> Self {
        let code = match Fault::of(&error) {
            Fault::BadReport => Code::Invalid,
            Fault::Unauthenticated => Code::Unauthorized,
            Fault::Forbidden => Code::Forbidden,
            Fault::Busy => Code::TooManyQueries,
            Fault::Timeout | Fault::Cancelled => Code::Timeout,
            _ => Code::QueryFailed,
        };
        Failure::new(code, error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let (name, status) = self.code.meaning();
        let mut response =
            (status, Json(json!({"error": self.message, "code": name}))).into_response();
        let header = match self.code {
            Code::DiskFull => Some((RETRY_AFTER, "5")),
            Code::MemoryFull | Code::TooManyQueries | Code::Unavailable => Some((RETRY_AFTER, "1")),
            Code::Unauthorized => Some((WWW_AUTHENTICATE, "Bearer")),
            _ => None,
        };
        response
            .headers_mut()
            .extend(header.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response.extensions_mut().insert(self.code);
        response
    }
}
