//! `POST /v1/tables/NAME/events`.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Path, State};
use axum::http::HeaderMap;
use axum::{Extension, Json};
use futures::executor::block_on;
use penstock_engine::{Credential, Engine, Parcel, Receipt, Refusal, is_quick};
use penstock_project::Name;
use penstock_wire::bundle;

use crate::failure::{Code, Failure};
use crate::http::Shared;
use crate::posted::{self, Posted};

const SMALL_BUNDLE_BYTES: usize = 8 << 10;

pub(crate) async fn receive(
    State(shared): State<Arc<Shared>>,
    Path(table): Path<String>,
    Extension(credential): Extension<Credential>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Receipt>, Failure> {
    let rights = shared.engine().rights(&credential)?;
    if !rights.writes(&Name::parse(&table)) {
        return Err(Failure::new(
            Code::Forbidden,
            format!("this token may not write to `{table}`"),
        ));
    }
    let (posted, share) = posted::read(&headers, body, &shared.bodies).await?;
    let (mut engine, share) = (shared.engine(), Arc::new(share));
    loop {
        match ingest(&engine, &table, (posted.clone(), share.clone())).await? {
            Ok(receipt) => return Ok(Json(receipt)),
            Err(Refusal::Closed) => engine = shared.service().engine_after(&engine).await,
            Err(Refusal::UnknownTable(_)) if !rights.knows_all_names() => {
                return Err(Failure::unknown_table(&table));
            }
            Err(refusal) => return Err(explain(refusal, &engine)),
        }
    }
}

/// The request's share of memory goes with it, as the work goes on if its sender gives up.
async fn ingest(
    engine: &Arc<Engine>,
    table: &str,
    (posted, share): (Posted, impl Send + 'static),
) -> Result<Result<Receipt, Refusal>, Failure> {
    let small = match &posted {
        Posted::Bundle(packed) => bundle::unpack_small(packed, SMALL_BUNDLE_BYTES),
        Posted::Events(_) => None,
    };
    let request = match (&posted, small.as_deref()) {
        (Posted::Events(request), _) | (_, Some([Parcel::Events(request)])) => Some(request),
        _ => None,
    };
    if request.is_some_and(is_quick) {
        return Ok(store(engine, table, posted, small).await);
    }
    let (engine, table) = (engine.clone(), table.to_owned());
    let work = move || {
        let receipt = block_on(store(&engine, &table, posted, small));
        drop(share);
        receipt
    };
    tokio::task::spawn_blocking(work).await.map_err(Failure::internal)
}

/// A bundle fails as a whole only where sending it again can help.
async fn store(
    engine: &Engine,
    table: &str,
    posted: Posted,
    unpacked: Option<Vec<Parcel>>,
) -> Result<Receipt, Refusal> {
    let parcels = match posted {
        Posted::Events(request) => return engine.ingest(table, request).await,
        Posted::Bundle(packed) => {
            unpacked.map_or_else(|| bundle::unpack(&packed), Ok).map_err(|why| match why {
                bundle::Error::TooLarge => Refusal::TooLarge(why.to_string()),
                bundle::Error::Unreadable(_) => Refusal::Invalid(why.to_string()),
            })?
        }
    };
    let mut total = engine.empty_receipt(table);
    for (at, outcome) in engine.ingest_parcels(table, parcels).await?.into_iter().enumerate() {
        match outcome {
            Ok(receipt) => total.add(receipt),
            Err(lasting @ (Refusal::Invalid(_) | Refusal::TooLarge(_) | Refusal::KeyReused)) => {
                total.refused.push(explain(lasting, engine).of_parcel(at));
            }
            Err(passing) => return Err(passing),
        }
    }
    Ok(total)
}

fn explain(refusal: Refusal, engine: &Engine) -> Failure {
    let code = match refusal {
        Refusal::UnknownTable(_) => Code::NotFound,
        Refusal::Invalid(_) => Code::Invalid,
        Refusal::TooLarge(_) => Code::TooLarge,
        Refusal::KeyReused => Code::KeyReused,
        Refusal::DiskFull(_) => Code::DiskFull,
        Refusal::Closed | Refusal::Failed(_) => Code::Unavailable,
        Refusal::MemoryFull => {
            let causes: Vec<String> =
                [refusal.to_string()].into_iter().chain(engine.flush_troubles()).collect();
            return Failure::new(Code::MemoryFull, causes.join("; "));
        }
    };
    Failure::new(code, refusal)
}
