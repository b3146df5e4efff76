//! `GET /v1/tables/NAME/schemas`, and `/VERSION` under it.

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::{Extension, Json};
use penstock_engine::{Credential, Engine, SchemaError, SchemaVersion};
use penstock_project::Name;
use serde_json::{Value, json};

use crate::failure::{Code, Failure};
use crate::http::Shared;

pub(crate) async fn list(
    State(shared): State<Arc<Shared>>,
    Extension(credential): Extension<Credential>,
    Path(table): Path<String>,
) -> Result<Json<Value>, Failure> {
    read(&shared, &credential, table, |engine, table| {
        let versions: Vec<Value> =
            engine.schema_versions(table)?.iter().map(SchemaVersion::describe).collect();
        Ok(json!({"versions": versions}))
    })
    .await
}

pub(crate) async fn export(
    State(shared): State<Arc<Shared>>,
    Extension(credential): Extension<Credential>,
    Path((table, version)): Path<(String, String)>,
) -> Result<Json<Value>, Failure> {
    let number = (version != "latest").then(|| version.parse()).transpose();
    let number =
        number.map_err(|_| Failure::new(Code::NotFound, "a version is a number, or `latest`"))?;
    read(&shared, &credential, table, move |engine, table| engine.json_schema(table, number)).await
}

/// For those who read the table or write to it.
async fn read(
    shared: &Shared,
    credential: &Credential,
    table: String,
    read: impl FnOnce(&Engine, &str) -> Result<Value, SchemaError> + Send + 'static,
) -> Result<Json<Value>, Failure> {
    let (engine, name) = (shared.engine(), Name::parse(&table));
    let rights = engine.rights(credential)?;
    let may_know = rights.writes(&name) || rights.reads_some_of(&name);
    if !rights.knows_all_names() && !(may_know && engine.has_table(&name)) {
        return Err(Failure::unknown_table(&table));
    }
    let outcome = tokio::task::spawn_blocking(move || read(&engine, &table)).await;
    outcome.map_err(Failure::internal)?.map(Json).map_err(|error| match error {
        SchemaError::Unknown(error) => Failure::new(Code::NotFound, error),
        SchemaError::Unreadable(error) => Failure::internal(error),
    })
}
