//! `POST /v1/sql` and `/v1/report`. A query runs on a thread of its own, which writes its rows into
//! a pipe.

mod format;
mod pipe;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::response::{IntoResponse, Response};
use penstock_engine::{Answer, Caller, Credential, Engine, Fault, Parameters, Report};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::sync::oneshot;

use crate::body;
use crate::failure::{Code, Failure};
use crate::http::Shared;
use crate::queries::Visit;
use format::Format;

const MAX_BODY_BYTES: usize = 1 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Question {
    sql: String,
    params: Option<Box<RawValue>>,
    /// Can only shorten the caller's limit.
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
                Ok((1..)
                    .map(|number: u64| number.to_string())
                    .zip(values.into_iter().map(Into::into))
                    .collect())
            }
            Some(named) => {
                let values: BTreeMap<String, Box<RawValue>> = serde_json::from_str(named)?;
                Ok(values.into_iter().map(|(name, it)| (name, it.into())).collect())
            }
        }
    }
}

pub(crate) async fn answer(
    State(shared): State<Arc<Shared>>,
    Extension(credential): Extension<Credential>,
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
    let visit = shared.queries.visit(
        "http",
        &credential,
        question.timeout_ms.map(Duration::from_millis),
        None,
    )?;
    respond(visit, format, question.verbatim, move |engine, caller| {
        Ok(engine.query_text(&question.sql, &parameters, caller)?)
    })
    .await
}

pub(crate) async fn report(
    State(shared): State<Arc<Shared>>,
    Extension(credential): Extension<Credential>,
    headers: HeaderMap,
    body: Body,
) -> Result<Response, Failure> {
    let format = Format::accepted(&headers)?;
    let (body, _share) = body::read(body, MAX_BODY_BYTES, &shared.bodies).await?;
    let report: Report = serde_json::from_slice(&body).map_err(|error| {
        let example = r#"{"relation": "events", "dimensions": ["country"], "measures": ["count"]}"#;
        Failure::new(Code::Invalid, format!("expected JSON such as {example}: {error}"))
    })?;
    let visit = shared.queries.visit(
        "report",
        &credential,
        report.timeout_ms.map(Duration::from_millis),
        None,
    )?;
    respond(visit, format, report.verbatim, move |engine, caller| {
        engine.report(&report, caller).map_err(|error| match Fault::of(&error) {
            Fault::UnknownRelation => Failure::new(Code::NotFound, error),
            _ => error.into(),
        })
    })
    .await
}

async fn respond(
    Visit { engine, caller, wanted }: Visit,
    format: Format,
    verbatim: bool,
    ask: impl FnOnce(&Engine, &Caller) -> Result<Answer, Failure> + Send + 'static,
) -> Result<Response, Failure> {
    let ((pipe, output), (started, start)) = (pipe::open(&caller.stop, wanted), oneshot::channel());
    let waiting = caller.clone();
    let work = move || {
        let outcome = ask(&engine, &caller).and_then(|mut answer| {
            let _ = started.send(answer.complete_through);
            let (schema, through) = (answer.schema.clone(), answer.complete_through);
            let mut batches = std::iter::from_fn(|| {
                pipe.send_if_stale();
                answer.next()
            });
            let written = format.write(&schema, &mut batches, through, verbatim, &mut &pipe);
            Ok(written.map_err(|it| {
                if caller.stop.is_cancelled() { caller.interruption() } else { it }
            })?)
        });
        pipe.close(outcome);
    };
    Caller::spawn(work).map_err(Failure::internal)?;

    // Planning cannot be interrupted, so the caller does not wait for it past the limit.
    let body = waiting
        .stop
        .run_until_cancelled(output.into_body(move |it| format.broken_ending(&it.message)))
        .await;
    let body = body.ok_or_else(|| waiting.interruption())??;
    let through = start.await.ok().flatten().and_then(|time| time.to_rfc_3339());
    let headers = [(CONTENT_TYPE, format.content_type()), (X_CONTENT_TYPE_OPTIONS, "nosniff")];
    Ok((headers, through.map(|time| [("penstock-complete-through", time)]), body).into_response())
}
