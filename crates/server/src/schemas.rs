//! `GET /v1/tables/NAME/schemas`, and `/VERSION` under it.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, State};
use penstock_engine::{Engine, SchemaError, SchemaVersion};
use serde_json::{Value, json};

use crate::Shared;
use crate::failure::{Code, Failure};

pub(crate) async fn list(
    State(shared): State<Arc<Shared>>,
    Path(table): Path<String>,
) -> Result<Json<Value>, Failure> {
    read(shared, move |engine| {
        let versions: Vec<Value> =
            engine.schema_versions(&table)?.iter().map(SchemaVersion::describe).collect();
        Ok(json!({"versions": versions}))
    })
    .await
}

pub(crate) async fn export(
    State(shared): State<Arc<Shared>>,
    Path((table, version)): Path<(String, String)>,
) -> Result<Json<Value>, Failure> {
    let number = (version != "latest").then(|| version.parse()).transpose();
    let number =
        number.map_err(|_| Failure::new(Code::NotFound, "a version is a number, or `latest`"))?;
    read(shared, move |engine| engine.json_schema(&table, number)).await
}

async fn read(
    shared: Arc<Shared>,
    read: impl FnOnce(&Engine) -> Result<Value, SchemaError> + Send + 'static,
) -> Result<Json<Value>, Failure> {
    let outcome = tokio::task::spawn_blocking(move || read(&shared.service.engine())).await;
    outcome.map_err(Failure::internal)?.map(Json).map_err(|error| match error {
        SchemaError::Unknown(error) => Failure::new(Code::NotFound, error),
        SchemaError::Unreadable(error) => Failure::internal(error),
    })
}
