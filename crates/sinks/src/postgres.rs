//! A table in PostgreSQL. Its cursor is a row of `penstock_deliveries`, which commits with the rows.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use arrow::array::RecordBatch;
use arrow::datatypes::DataType;
use penstock_postgres::{Address, Client, identifier, literal};
use penstock_project::{Name, PostgresConnection, PostgresSink};
use penstock_render::Batches;
use penstock_render::postgres::{Encoder, Scalar, Type};
use penstock_timeline::{Bucket, CALENDAR, Instant, NULL_TIME, Range, to_rfc_3339};
use serde::{Deserialize, Serialize};

use crate::{Cursor, Destination, Source};

const LONGEST_NAME: usize = 63;
/// A statement stays far below PostgreSQL's limit of a gigabyte.
const STATEMENT_BYTES: usize = 16 << 20;

pub(crate) struct Table<'a> {
    client: Client,
    source: Source<'a>,
    target: Name,
    /// In SQL.
    table: String,
    deliveries: String,
    state: Option<State>,
}

#[derive(Serialize, Deserialize)]
struct State {
    cursor: Cursor,
    /// Tells the table from a later one of its name.
    oid: String,
    /// The type that each column was last delivered in.
    columns: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Stored {
    source: String,
    state: State,
}

impl<'a> Table<'a> {
    pub fn open(
        sink: &PostgresSink,
        connection: &PostgresConnection,
        source: Source<'a>,
    ) -> Result<Self> {
        let target = match sink.table.as_deref().map(|it| it.split_once('.').ok_or(it)) {
            Some(Ok((schema, name))) => Name::new(Some(schema), name),
            Some(Err(name)) => Name::new(None, name),
            None => source.name.clone(),
        };
        let columns = source.snapshot.spec.schema.fields().iter().map(|it| it.name());
        if let Some(name) =
            columns.chain([&target.schema, &target.name]).find(|it| it.len() > LONGEST_NAME)
        {
            bail!(
                "`{name}` is longer than the {LONGEST_NAME} bytes that PostgreSQL keeps of a name"
            );
        }
        let qualified = |name: &str| format!("{}.{}", identifier(&target.schema), identifier(name));
        let (table, deliveries) = (qualified(&target.name), qualified("penstock_deliveries"));
        let mut client = Client::connect(&Address::of(connection)?, false)?;
        client.run("SET lock_timeout = '30s'; SET standard_conforming_strings = on; SET default_transaction_isolation = 'read committed'")?;
        let mut opened = Table { client, source, target, table, deliveries, state: None };
        opened.state = opened.read_state()?;
        Ok(opened)
    }

    /// Empty if there is no such table.
    fn oid(&mut self, table: &str) -> Result<String> {
        self.client.text(&format!("SELECT to_regclass({})::oid", literal(table)))
    }

    fn read_state(&mut self) -> Result<Option<State>> {
        let (table, deliveries) = (self.table.clone(), self.deliveries.clone());
        let mut stored = None;
        if !self.oid(&deliveries)?.is_empty() {
            let query = format!(
                "SELECT source, state FROM {deliveries} WHERE target = {}",
                literal(&self.target.name)
            );
            stored = self.client.rows::<Stored>(&query)?.pop();
        }
        let oid = self.oid(&table)?;
        let is_ours = stored.as_ref().is_some_and(|it| it.source == self.source.name.to_string());
        ensure!(
            is_ours
                || oid.is_empty()
                || self.client.text(&format!("SELECT 1 FROM {table} LIMIT 1"))?.is_empty(),
            "{table} has rows that were not delivered from `{}`; empty it, or name another `table`",
            self.source.name
        );
        Ok(stored.map(|Stored { state, .. }| match is_ours && state.oid == oid {
            true => state,
            false => {
                let cursor = Cursor { revision: state.cursor.revision, ..Cursor::default() };
                State { cursor, oid, columns: BTreeMap::new() }
            }
        }))
    }

    fn columns(&self) -> Vec<(String, String)> {
        let fields = self.source.snapshot.spec.schema.fields().iter();
        fields.map(|it| (it.name().clone(), Type::of(it.data_type()).to_string())).collect()
    }

    /// Each step is taken only if it is needed, as even `IF NOT EXISTS` asks for the right to it.
    fn define(&mut self) -> Result<()> {
        let (table, deliveries, columns) =
            (self.table.clone(), self.deliveries.clone(), self.columns());
        let schema = identifier(&self.target.schema);
        let mut steps = Vec::new();
        if self.oid(&deliveries)?.is_empty() {
            // Sinks that start together would both create these.
            self.client.run("SELECT pg_advisory_xact_lock(hashtext('penstock_deliveries'))")?;
            let exists = format!(
                "SELECT 1 FROM pg_namespace WHERE nspname = {}",
                literal(&self.target.schema)
            );
            steps.extend(
                self.client.text(&exists)?.is_empty().then(|| format!("CREATE SCHEMA {schema}")),
            );
            steps.push(format!(
                "CREATE TABLE IF NOT EXISTS {deliveries} (target text PRIMARY KEY, source text NOT NULL, \
                 revision bigint NOT NULL, delivered_at timestamptz NOT NULL, state json NOT NULL)"
            ));
        }
        if self.oid(&table)?.is_empty() {
            let listed: Vec<_> =
                columns.iter().map(|(name, kind)| format!("{} {kind}", identifier(name))).collect();
            steps.push(format!("CREATE TABLE {table} ({})", listed.join(", ")));
            let time = self.source.snapshot.spec.time.as_deref();
            steps.extend(time.map(|it| format!("CREATE INDEX ON {table} ({})", identifier(it))));
        } else {
            let present: Vec<BTreeMap<String, String>> = self.client.rows(&format!(
                "SELECT attname FROM pg_attribute WHERE attrelid = {}::regclass AND NOT attisdropped",
                literal(&table)
            ))?;
            for (name, kind) in &columns {
                let (column, delivered) =
                    (identifier(name), self.state.as_ref().and_then(|it| it.columns.get(name)));
                if present.iter().all(|it| it["attname"] != *name) {
                    steps.push(format!("ALTER TABLE {table} ADD {column} {kind}"));
                } else if delivered.is_some_and(|it| it != kind) {
                    // Only expired rows keep their values, as the rest are delivered again.
                    let kept = self
                        .source
                        .snapshot
                        .expired()
                        .hull()
                        .map_or("false".into(), |it| self.condition(it));
                    let value = format!("CASE WHEN {kept} THEN {column}::text::{kind} END");
                    steps.push(format!(
                        "ALTER TABLE {table} ALTER {column} TYPE {kind} USING {value}"
                    ));
                }
            }
        }
        steps.iter().try_for_each(|it| self.client.run(it).map(drop))
    }

    fn condition(&self, range: Range) -> String {
        let (spec, zone) = (&self.source.snapshot.spec, self.source.snapshot.lake.zone);
        let Some(field) =
            spec.time_position().map(|at| spec.schema.field(at)).filter(|_| range != Range::ALL)
        else {
            return "true".into();
        };
        let time = identifier(field.name());
        let bound = |instant: Instant, comparison: &str| {
            let value = match Some(instant).filter(|it| CALENDAR.contains(*it))? {
                it if *field.data_type() == DataType::Date32 => {
                    format!("DATE '1970-01-01' + {}", zone.date(Bucket::day(zone).ceil(it)))
                }
                it => format!("TIMESTAMPTZ '{}'", to_rfc_3339(it)?),
            };
            Some(format!("{time} {comparison} {value}"))
        };
        let bounds: Vec<_> =
            [bound(range.start, ">="), bound(range.end, "<")].into_iter().flatten().collect();
        match (range, bounds.join(" AND ")) {
            (Range::NULL, _) => format!("{time} IS NULL"),
            (_, real) if real.is_empty() => format!("{time} IS NOT NULL"),
            (Range { start: NULL_TIME, .. }, real) => format!("{time} IS NULL OR {real}"),
            (_, real) => real,
        }
    }

    /// Each column travels as one array. An array column is sent as text, since `unnest` would
    /// flatten it.
    fn insert(&mut self, batch: &RecordBatch) -> Result<()> {
        let (mut names, mut values, mut arrays) = (Vec::new(), Vec::new(), Vec::new());
        for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
            let (name, kind, mut text) =
                (identifier(field.name()), Type::of(field.data_type()), Vec::new());
            Encoder::new(column, kind, false)?.text_array(0..batch.num_rows(), &mut text)?;
            ensure!(
                !text.contains(&0),
                "the column {name} holds a NUL character, which PostgreSQL cannot store"
            );
            let sent =
                Type { is_array: true, ..if kind.is_array { Scalar::Text.into() } else { kind } };
            arrays.push(format!(
                "unnest('{}'::{sent}) AS {name}",
                String::from_utf8(text)?.replace('\'', "''")
            ));
            values.push(format!("{name}::{kind}"));
            names.push(name);
        }
        let rows = batch.num_rows();
        if rows > 1 && arrays.iter().map(String::len).sum::<usize>() > STATEMENT_BYTES {
            self.insert(&batch.slice(0, rows / 2))?;
            return self.insert(&batch.slice(rows / 2, rows - rows / 2));
        }
        let [names, values, arrays] = [names, values, arrays].map(|it| it.join(", "));
        let statement = format!(
            "INSERT INTO {} ({names}) SELECT {values} FROM (SELECT {arrays}) sent",
            self.table
        );
        self.client.run(&statement).map(drop)
    }
}

impl Destination for Table<'_> {
    fn cursor(&self) -> Option<Cursor> {
        self.state.as_ref().map(|it| it.cursor.clone())
    }

    fn needs_order(&self) -> bool {
        false
    }

    fn replace(&mut self, range: Range, rows: Batches, after: &Cursor) -> Result<()> {
        let table = self.table.clone();
        // The transaction of a process that has died may still be committing.
        self.client
            .run(&format!("BEGIN; SELECT pg_advisory_xact_lock(hashtext({}))", literal(&table)))?;
        let revision = |state: &Option<State>| state.as_ref().map(|it| it.cursor.revision);
        ensure!(
            revision(&self.read_state()?) == revision(&self.state),
            "another delivery to {table} came first"
        );
        self.define()?;
        self.client.run(&format!("DELETE FROM {table} WHERE {}", self.condition(range)))?;
        for batch in rows {
            self.insert(&batch?).with_context(|| format!("cannot write to {table}"))?;
        }
        // A column that the view has lost may come back in another type.
        let earlier = self.state.as_ref().map(|it| it.columns.clone()).unwrap_or_default();
        let state = State {
            cursor: after.clone(),
            oid: self.oid(&table)?,
            columns: earlier.into_iter().chain(self.columns()).collect(),
        };
        let [target, source, json] = [
            self.target.name.clone(),
            self.source.name.to_string(),
            serde_json::to_string(&state)?,
        ]
        .map(|it| literal(&it));
        self.client.run(&format!(
            "INSERT INTO {} VALUES ({target}, {source}, {}, now(), {json}) ON CONFLICT (target) DO UPDATE SET \
             (source, revision, delivered_at, state) = (excluded.source, excluded.revision, now(), excluded.state); COMMIT",
            self.deliveries, after.revision
        ))?;
        self.state = Some(state);
        Ok(())
    }
}
