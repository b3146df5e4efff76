//! Arrow Flight SQL. The server keeps nothing between calls: a ticket is the command itself, and a
//! prepared statement's handle holds its SQL and parameters.

mod metadata;
mod statement;

use std::pin::pin;
use std::sync::Arc;

use anyhow::Context;
use arrow::ipc::writer::IpcWriteOptions;
use arrow_flight::decode::FlightRecordBatchStream;
use arrow_flight::encode::FlightDataEncoderBuilder;
use arrow_flight::error::FlightError;
use arrow_flight::flight_service_server::{FlightService, FlightServiceServer};
use arrow_flight::sql::{
    ActionCreatePreparedStatementRequest, Any, Command, DoPutPreparedStatementResult,
    ProstMessageExt,
};
use arrow_flight::{
    Action, ActionType, Criteria, Empty, FlightData, FlightDescriptor, FlightEndpoint, FlightInfo,
    HandshakeRequest, HandshakeResponse, PollInfo, PutResult, SchemaAsIpc, SchemaResult, Ticket,
};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine as _};
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use penstock_engine::{Caller, Engine, Fault};
use prost::Message;
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tonic::metadata::MetadataMap;
use tonic::{Code, Request, Response, Status, Streaming};

use crate::guard::{Guard, authorization};
use crate::listen::{HEAD_TIMEOUT, secure};
use crate::queries::{Queries, Visit};
use statement::Handle;

/// Calls that plan and do not run, which wait in no class's queue.
const MAX_PLANNING: usize = 64;
const CREATE: &str = "CreatePreparedStatement";
const CLOSE: &str = "ClosePreparedStatement";

type Reply<T> = Result<Response<T>, Status>;
type Stream<T> = BoxStream<'static, Result<T, Status>>;

pub(crate) struct Flight {
    queries: Queries,
    guard: Guard,
    planning: Arc<Semaphore>,
}

pub(crate) async fn converse(
    stream: TcpStream,
    tls: Option<TlsAcceptor>,
    stopping: CancellationToken,
    flight: Arc<Flight>,
) {
    let Some(stream) = secure(stream, tls, &stopping).await else { return };
    // A client that never speaks must not keep its place.
    let mut stream = tokio::io::BufReader::new(stream);
    let first =
        tokio::time::timeout(HEAD_TIMEOUT, tokio::io::AsyncBufReadExt::fill_buf(&mut stream));
    let Some(Ok(Ok(_))) = stopping.run_until_cancelled(first).await else { return };
    let mut http = http2::Builder::new(TokioExecutor::new());
    http.timer(TokioTimer::new())
        .keep_alive_interval(HEAD_TIMEOUT)
        .keep_alive_timeout(HEAD_TIMEOUT);
    let service = TowerToHyperService::new(FlightServiceServer::from_arc(flight));
    let mut connection = pin!(http.serve_connection(TokioIo::new(stream), service));
    if stopping.run_until_cancelled(connection.as_mut()).await.is_none() {
        connection.as_mut().graceful_shutdown();
        let _ = connection.await;
    }
}

fn status(error: anyhow::Error) -> Status {
    let code = match Fault::of(&error) {
        Fault::UnknownRelation => Code::NotFound,
        Fault::Unauthenticated => Code::Unauthenticated,
        Fault::Forbidden => Code::PermissionDenied,
        Fault::Busy | Fault::OutOfMemory | Fault::ScanLimit => Code::ResourceExhausted,
        Fault::Timeout => Code::DeadlineExceeded,
        Fault::Cancelled => Code::Cancelled,
        Fault::Storage => Code::Internal,
        _ => Code::InvalidArgument,
    };
    // It travels in a header, which clients keep short.
    let message = format!("{error:#}");
    Status::new(code, &message[..message.floor_char_boundary(2000)])
}

fn unsupported<T>() -> Result<T, Status> {
    Err(Status::unimplemented("Penstock only answers queries over Flight SQL"))
}

fn command(bytes: &[u8]) -> Result<Command, Status> {
    let any = Any::decode(bytes).ok().and_then(|it| Command::try_from(it).ok());
    any.ok_or_else(|| Status::invalid_argument("expected a Flight SQL command"))
}

fn one<T: Send + 'static>(item: T) -> Response<Stream<T>> {
    Response::new(stream::iter([Ok(item)]).boxed())
}

/// A bearer's token, or the password of any user.
fn secret(headers: &MetadataMap) -> Option<String> {
    let header = headers.get("authorization").and_then(|it| it.to_str().ok());
    let password = || {
        let pair = BASE64_STANDARD_NO_PAD
            .decode(authorization(header, "basic")?.trim_end_matches('='))
            .ok()?;
        Some(str::from_utf8(&pair).ok()?.split_once(':')?.1.to_owned())
    };
    authorization(header, "bearer").map(String::from).or_else(password)
}

impl Flight {
    pub fn new(queries: Queries, guard: Guard) -> Self {
        Flight { queries, guard, planning: Semaphore::new(MAX_PLANNING).into() }
    }

    fn visit(&self, headers: &MetadataMap) -> Result<Visit, Status> {
        let credential =
            self.guard.identify(secret(headers).as_deref(), &self.queries.service.engine());
        let credential = credential.ok_or_else(|| {
            Status::unauthenticated("send a valid token, as a bearer's or as the password")
        })?;
        self.queries.visit("flight", &credential, None, None).map_err(status)
    }

    async fn plan<T: Send + 'static>(
        &self,
        Visit { engine, caller, wanted: _wanted }: Visit,
        work: impl FnOnce(&Engine, &Caller) -> anyhow::Result<T> + Send + 'static,
    ) -> Result<T, Status> {
        let (place, (done, outcome)) =
            (self.planning.clone().acquire_owned().await, oneshot::channel());
        Caller::spawn(move || drop((done.send(work(&engine, &caller)), place)))?;
        outcome.await.map_err(|_| Status::internal("the query crashed"))?.map_err(status)
    }

    async fn schema(
        &self,
        request: &Request<FlightDescriptor>,
    ) -> Result<arrow::datatypes::SchemaRef, Status> {
        let (visit, command) = (self.visit(request.metadata())?, command(&request.get_ref().cmd)?);
        self.plan(visit, move |engine, caller| match Handle::of(&command)? {
            Some(handle) => handle.schema(engine, caller),
            None => Ok(metadata::answer(command, &[])?.schema()),
        })
        .await
    }
}

#[tonic::async_trait]
impl FlightService for Flight {
    type HandshakeStream = Stream<HandshakeResponse>;
    type ListFlightsStream = Stream<FlightInfo>;
    type DoGetStream = Stream<FlightData>;
    type DoPutStream = Stream<PutResult>;
    type DoExchangeStream = Stream<FlightData>;
    type DoActionStream = Stream<arrow_flight::Result>;
    type ListActionsStream = Stream<ActionType>;

    /// The password is a token already, so it is handed back as the bearer's.
    async fn handshake(
        &self,
        request: Request<Streaming<HandshakeRequest>>,
    ) -> Reply<Self::HandshakeStream> {
        self.visit(request.metadata())?;
        let mut response = one(HandshakeResponse::default());
        if let Ok(header) =
            format!("Bearer {}", secret(request.metadata()).unwrap_or("none".into())).parse()
        {
            response.metadata_mut().insert("authorization", header);
        }
        Ok(response)
    }

    async fn get_flight_info(&self, request: Request<FlightDescriptor>) -> Reply<FlightInfo> {
        let (schema, descriptor) = (self.schema(&request).await?, request.into_inner());
        let info = FlightInfo::new().try_with_schema(&schema).map_err(|it| status(it.into()))?;
        let endpoint = FlightEndpoint::new().with_ticket(Ticket::new(descriptor.cmd.clone()));
        Ok(Response::new(info.with_endpoint(endpoint).with_descriptor(descriptor)))
    }

    async fn get_schema(&self, request: Request<FlightDescriptor>) -> Reply<SchemaResult> {
        let schema = self.schema(&request).await?;
        let result = SchemaResult::try_from(SchemaAsIpc::new(&schema, &IpcWriteOptions::default()));
        result.map(Response::new).map_err(|it| status(it.into()))
    }

    async fn do_get(&self, request: Request<Ticket>) -> Reply<Self::DoGetStream> {
        let (visit, command) =
            (self.visit(request.metadata())?, command(&request.get_ref().ticket)?);
        let (schema, batches) = match Handle::of(&command).map_err(status)? {
            None => {
                let batch = self
                    .plan(visit, |engine, caller| {
                        metadata::answer(command, &engine.listing(caller)?)
                    })
                    .await?;
                (batch.schema(), stream::iter([Ok(batch)]).boxed())
            }
            Some(handle) => {
                let Visit { engine, caller, wanted } = visit;
                let ((started, start), (rows, mut received)) =
                    (oneshot::channel(), mpsc::channel(2));
                Caller::spawn(move || handle.run(&engine, &caller, started, &rows))?;
                let schema = start
                    .await
                    .map_err(|_| Status::internal("the query crashed"))?
                    .map_err(status)?;
                let sent = stream::poll_fn(move |context| {
                    let _ = &wanted;
                    // The rows end with `None`. If they only stop, the query has not finished.
                    received.poll_recv(context).map(|it| {
                        it.unwrap_or(Some(Err(Fault::Timeout.error("the query was stopped"))))
                    })
                });
                (schema, sent.map_err(|it| FlightError::from(status(it))).boxed())
            }
        };
        let encoded = FlightDataEncoderBuilder::new().with_schema(schema).build(batches);
        Ok(Response::new(encoded.map_err(Status::from).boxed()))
    }

    /// Binds a prepared statement's parameters.
    async fn do_put(&self, request: Request<Streaming<FlightData>>) -> Reply<Self::DoPutStream> {
        self.visit(request.metadata())?;
        let mut messages = request.into_inner();
        let first = messages.message().await?.unwrap_or_default();
        let command = command(first.flight_descriptor.as_ref().map_or(&[][..], |it| &it.cmd))?;
        let Some(mut handle) = Handle::of(&command).map_err(status)? else { return unsupported() };
        let messages = stream::iter([Ok(first)]).chain(messages).map_err(FlightError::from);
        let messages = messages.try_filter(|it| std::future::ready(!it.data_header.is_empty()));
        let (mut batches, mut rows) = (FlightRecordBatchStream::new_from_flight_data(messages), 0);
        while let Some(batch) = batches.try_next().await? {
            rows += batch.num_rows();
            if rows > 1 {
                return Err(Status::invalid_argument("a query takes one row of parameters"));
            } else if batch.num_rows() == 1 {
                handle.bind(&batch).map_err(status)?;
            }
        }
        let result =
            DoPutPreparedStatementResult { prepared_statement_handle: Some(handle.to_bytes()) };
        Ok(one(PutResult { app_metadata: result.encode_to_vec().into() }))
    }

    async fn do_action(&self, request: Request<Action>) -> Reply<Self::DoActionStream> {
        let (visit, action) = (self.visit(request.metadata())?, request.into_inner());
        match action.r#type.as_str() {
            CLOSE => Ok(Response::new(stream::empty().boxed())),
            CREATE => {
                let prepare = move |engine: &Engine, caller: &Caller| {
                    let request = Any::decode(action.body)?
                        .unpack::<ActionCreatePreparedStatementRequest>()?;
                    Handle::new(request.context("expected a statement to prepare")?.query)
                        .prepare(engine, caller)
                };
                Ok(one(arrow_flight::Result::new(
                    self.plan(visit, prepare).await?.as_any().encode_to_vec(),
                )))
            }
            _ => unsupported(),
        }
    }

    async fn list_actions(&self, _: Request<Empty>) -> Reply<Self::ListActionsStream> {
        let actions = [CREATE, CLOSE]
            .map(|it| Ok(ActionType { r#type: it.into(), description: String::new() }));
        Ok(Response::new(stream::iter(actions).boxed()))
    }

    async fn list_flights(&self, _: Request<Criteria>) -> Reply<Self::ListFlightsStream> {
        unsupported()
    }

    async fn poll_flight_info(&self, _: Request<FlightDescriptor>) -> Reply<PollInfo> {
        unsupported()
    }

    async fn do_exchange(
        &self,
        _: Request<Streaming<FlightData>>,
    ) -> Reply<Self::DoExchangeStream> {
        unsupported()
    }
}
