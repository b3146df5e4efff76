//! The Delta transaction log at protocol (1, 2): the actions that Penstock writes and replays.

pub(crate) mod checkpoint;
pub(crate) mod log;
mod schema;
pub(crate) mod stats;

use std::collections::BTreeMap;

use penstock_timeline::Zone;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{DataFile, Result, TableSpec};

/// The `txn` action of this application holds the id of the commit's ledger.
pub(crate) const LEDGER_APPLICATION: &str = "penstock.ledger";
const TIME_PROPERTY: &str = "penstock.timeColumn";
const KEY_PROPERTY: &str = "penstock.key";
const TIME_TAG: &str = "penstock.time";
const FIRST_KEY_TAG: &str = "penstock.firstKey";
const EXTRAS_TAG: &str = "penstock.extra";

/// One line of a commit.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Action {
    CommitInfo(Value),
    Protocol(Protocol),
    MetaData(Metadata),
    Txn(Txn),
    Add(Add),
    Remove(Remove),
}

#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Protocol {
    min_reader_version: u32,
    min_writer_version: u32,
}

pub(crate) const PROTOCOL: Protocol = Protocol { min_reader_version: 1, min_writer_version: 2 };

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Metadata {
    pub id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    description: Option<String>,
    format: Value,
    schema_string: String,
    partition_columns: Vec<String>,
    configuration: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Txn {
    pub app_id: String,
    pub version: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Add {
    pub path: String,
    partition_values: BTreeMap<String, String>,
    size: u64,
    modification_time: i64,
    data_change: bool,
    stats: String,
    tags: Option<BTreeMap<String, String>>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Remove {
    pub path: String,
    deletion_timestamp: i64,
    data_change: bool,
}

impl Metadata {
    pub fn new(id: &str, spec: &TableSpec) -> Result<Self> {
        let time = spec.time.iter().map(|name| (TIME_PROPERTY.into(), name.clone()));
        let key =
            (!spec.key.is_empty()).then(|| (KEY_PROPERTY.into(), json!(spec.key).to_string()));
        Ok(Metadata {
            id: id.into(),
            description: spec.description.clone(),
            format: json!({"provider": "parquet", "options": {}}),
            schema_string: schema::to_json(spec.schema.fields(), &spec.comments)?.to_string(),
            partition_columns: Vec::new(),
            configuration: time.chain(key).collect(),
        })
    }

    pub fn spec(&self, zone: Zone) -> Option<TableSpec> {
        let (schema, comments) =
            schema::from_json(&serde_json::from_str(&self.schema_string).ok()?, zone)?;
        let key = self.configuration.get(KEY_PROPERTY).map_or("[]", String::as_str);
        Some(TableSpec {
            schema: schema.into(),
            time: self.configuration.get(TIME_PROPERTY).cloned(),
            key: serde_json::from_str(key).ok()?,
            description: self.description.clone(),
            comments,
        })
    }
}

impl Add {
    pub fn new(file: &DataFile, now_millis: i64, data_change: bool) -> Self {
        let time = json!([file.time_bounds, file.has_null_time]).to_string();
        let extras = file.extras.as_ref().map(|it| (EXTRAS_TAG.into(), json!(it).to_string()));
        let key = file.first_key.as_ref().map(|it| (FIRST_KEY_TAG.into(), json!(it).to_string()));
        Add {
            path: file.name.clone(),
            partition_values: BTreeMap::new(),
            size: file.bytes,
            modification_time: now_millis,
            data_change,
            stats: file.stats.clone(),
            tags: Some([(TIME_TAG.into(), time)].into_iter().chain(extras).chain(key).collect()),
        }
    }

    pub fn into_file(self) -> Option<DataFile> {
        #[derive(Deserialize)]
        struct Count {
            #[serde(rename = "numRecords")]
            rows: u64,
        }
        let tags = self.tags?;
        let (time_bounds, has_null_time) = serde_json::from_str(tags.get(TIME_TAG)?).ok()?;
        let Count { rows } = serde_json::from_str(&self.stats).ok()?;
        Some(DataFile {
            name: self.path,
            bytes: self.size,
            rows,
            time_bounds,
            has_null_time,
            extras: tags.get(EXTRAS_TAG).and_then(|it| serde_json::from_str(it).ok()),
            first_key: tags.get(FIRST_KEY_TAG).and_then(|it| serde_json::from_str(it).ok()),
            stats: self.stats,
        })
    }
}

impl Remove {
    pub fn new(file: &DataFile, now_millis: i64, data_change: bool) -> Self {
        Remove { path: file.name.clone(), deletion_timestamp: now_millis, data_change }
    }
}

pub(crate) fn to_lines(actions: &[Action]) -> String {
    actions.iter().map(|action| format!("{}\n", json!(action))).collect()
}
