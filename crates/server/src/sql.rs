//! `POST /v1/sql`. A query runs on a thread of its own, which writes its rows into a pipe.

mod format;
mod pipe;

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::response::{IntoResponse, Response};
use penstock_engine::{Caller, Parameters, Stop};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::sync::oneshot;

use crate::failure::{Code, Failure};
use crate::{Shared, body};
use format::Format;

pub(crate) const MAX_RUNNING: usize = 64;
const MAX_BODY_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Question {
    sql: String,
    params: Option<Box<RawValue>>,
    /// Can only shorten `query_timeout`.
    timeout_ms: Option<u64>,
    #[serde(default)]
    verbatim: bool,
}

impl Question {
    fn parameters(&self) -> serde_json::Result<Parameters> {
        match self.params.as_deref().map(RawValue::get) {
            None => Ok(Parameters::new()),
            Some(list) if list.starts_with('[') => {
                let values: Vec<Box<RawValue>> = serde_json::from_str(list)?;
                Ok((1..).map(|number: u64| number.to_string()).zip(values).collect())
            }
            Some(named) => serde_json::from_str(named),
        }
    }
}

pub(crate) async fn answer(
    State(shared): State<Arc<Shared>>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Failure> {
    let format = Format::accepted(&headers)?;
    let (body, _share) = body::read(body, MAX_BODY_BYTES, &shared.bodies).await?;
    let invalid = |error| {
        Failure::new(
            Code::Invalid,
            format!(r#"expected JSON such as {{"sql": "SELECT $1", "params": [1]}}: {error}"#),
        )
    };
    let question: Question = serde_json::from_slice(&body).map_err(invalid)?;
    let parameters = question.parameters().map_err(invalid)?;
    let busy = |_| {
        Failure::new(Code::TooManyQueries, format!("{MAX_RUNNING} queries are running already"))
    };
    let slot = shared.queries.clone().try_acquire_owned().map_err(busy)?;

    let engine = shared.service.engine();
    let limit = Duration::from_micros(engine.settings().http.query_timeout as u64);
    let limit = limit.min(question.timeout_ms.map_or(limit, Duration::from_millis));
    let (stop, deadline) = (Stop::new(), Instant::now() + limit);
    let caller = Caller {
        interface: "http",
        may_read_files: false,
        stop: stop.clone(),
        deadline: Some(deadline),
    };
    let timer = stop.clone();
    tokio::spawn(async move {
        timer.run_until_cancelled(tokio::time::sleep_until(deadline.into())).await;
        timer.cancel();
    });
    let timed_out = move || {
        Failure::new(Code::Timeout, format!("the query was stopped at its time limit of {limit:?}"))
    };
    let ((pipe, output), (started, start)) = (pipe::open(&stop), oneshot::channel());
    let work = move || {
        let outcome =
            engine.query_text(&question.sql, &parameters, &caller).and_then(|mut answer| {
                let _ = started.send(answer.complete_through);
                let (schema, through) = (answer.schema.clone(), answer.complete_through);
                let mut batches = std::iter::from_fn(|| {
                    pipe.send_if_stale();
                    answer.next()
                });
                format.write(&schema, &mut batches, through, question.verbatim, &mut &pipe)
            });
        drop(slot);
        pipe.close(outcome.map_err(|error| match caller.stop.is_cancelled() {
            true => timed_out(),
            false => Failure::new(Code::QueryFailed, error),
        }));
    };
    Caller::spawn(work).map_err(Failure::internal)?;

    // Planning cannot be interrupted, so the caller does not wait for it past the limit.
    let body = tokio::time::timeout_at(
        deadline.into(),
        output.into_body(move |it| format.broken_ending(&it.message)),
    );
    let body = body.await.map_err(|_| timed_out())??;
    let through = start.await.ok().flatten().and_then(|time| time.to_rfc_3339());
    let headers = [(CONTENT_TYPE, format.content_type()), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, through.map(|time| [("penstock-complete-through", time)]), body).into_response())
}
