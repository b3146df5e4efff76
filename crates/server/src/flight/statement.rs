use anyhow::{Context, Result};
use arrow::array::RecordBatch;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow::ipc::writer::IpcWriteOptions;
use arrow_flight::sql::{ActionCreatePreparedStatementResult, Command};
use arrow_flight::{IpcMessage, SchemaAsIpc};
use bytes::Bytes;
use futures::executor::block_on;
use penstock_engine::{Caller, Description, Engine, Fault, Parameters, Statement, parameter_names};
use penstock_render::{plain_batch, plain_schema};
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use crate::parameters;

/// A query, and the values that are bound to it. A client that forges one gains only what it could
/// have written as SQL.
#[derive(Serialize, Deserialize)]
pub(super) struct Handle {
    sql: String,
    parameters: Parameters,
}

/// Planning and running can differ in which columns they know to have no NULL.
fn as_sent(schema: &Schema) -> SchemaRef {
    let plain = plain_schema(schema);
    Schema::new(Vec::from_iter(
        plain.fields().iter().map(|it| Field::new(it.name(), it.data_type().clone(), true)),
    ))
    .into()
}

fn encoded(schema: &Schema) -> Result<Bytes> {
    Ok(IpcMessage::try_from(SchemaAsIpc::new(schema, &IpcWriteOptions::default()))?.0)
}

impl Handle {
    pub fn new(sql: String) -> Self {
        Handle { sql, parameters: Parameters::new() }
    }

    /// `None` if the command is no query.
    pub fn of(command: &Command) -> Result<Option<Self>> {
        Ok(match command {
            Command::CommandStatementQuery(it) => Some(Handle::new(it.query.clone())),
            Command::CommandPreparedStatementQuery(it) => Some(
                serde_json::from_slice(&it.prepared_statement_handle)
                    .context("no such prepared statement")?,
            ),
            _ => None,
        })
    }

    pub fn to_bytes(&self) -> Bytes {
        serde_json::to_vec(self).expect("it is plain data").into()
    }

    pub fn bind(&mut self, row: &RecordBatch) -> Result<()> {
        let values = row
            .columns()
            .iter()
            .zip(1u32..)
            .map(|(it, number)| Ok((number.to_string(), parameters::from_arrow(it)?)));
        self.parameters = values.collect::<Result<_>>()?;
        Ok(())
    }

    pub fn schema(&self, engine: &Engine, caller: &Caller) -> Result<SchemaRef> {
        let mut statement = Statement::one(&self.sql)?;
        if !self.parameters.is_empty() {
            statement = statement.bound(&self.parameters)?;
        }
        Ok(as_sent(&engine.describe(statement, caller)?.columns))
    }

    pub fn prepare(
        &self,
        engine: &Engine,
        caller: &Caller,
    ) -> Result<ActionCreatePreparedStatementResult> {
        let statement = Statement::one(&self.sql)?;
        let mut result = ActionCreatePreparedStatementResult {
            prepared_statement_handle: self.to_bytes(),
            ..Default::default()
        };
        let count = parameter_names(&statement.syntax).len();
        match engine.describe(statement, caller) {
            // Its types may depend on those of its parameters.
            Err(error) if count > 0 && Fault::of(&error) == Fault::Other => {}
            described => {
                let Description { columns, parameters } = described?;
                let parameter = |number: usize| {
                    let known = parameters.iter().find(|it| it.0 == number.to_string());
                    Field::new(
                        format!("${number}"),
                        known.map_or(DataType::Null, |it| it.1.clone()),
                        true,
                    )
                };
                result.dataset_schema = encoded(&as_sent(&columns))?;
                result.parameter_schema =
                    encoded(&as_sent(&Schema::new(Vec::from_iter((1..=count).map(parameter)))))?;
            }
        }
        Ok(result)
    }

    /// Sends the schema, then each batch, and then `None`.
    pub fn run(
        &self,
        engine: &Engine,
        caller: &Caller,
        started: oneshot::Sender<Result<SchemaRef>>,
        rows: &mpsc::Sender<Option<Result<RecordBatch>>>,
    ) {
        let answer = match engine.query_text(&self.sql, &self.parameters, caller) {
            Ok(answer) => answer,
            Err(error) => return drop(started.send(Err(error))),
        };
        let schema = as_sent(&answer.schema);
        let _ = started.send(Ok(schema.clone()));
        for message in answer.map(|it| plain_batch(&it?, &schema)).map(Some).chain([None]) {
            if !matches!(
                block_on(caller.stop.run_until_cancelled(rows.send(message))),
                Some(Ok(()))
            ) {
                return;
            }
        }
    }
}
