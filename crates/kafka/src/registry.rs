//! Avro in Confluent's framing: a zero byte, the id of a schema in a registry, and the record.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use penstock_decode::AvroSchema;
use penstock_project::KafkaConnection;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Deserialize;

use crate::client::expanded;

const MAX_SCHEMAS_KEPT: usize = 1000;
const MAX_REFERENCES: usize = 1000;

pub(crate) struct Registry {
    url: String,
    authorization: Option<String>,
    client: ureq::Agent,
    schemas: HashMap<u32, Result<AvroSchema, String>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Registered {
    schema: String,
    schema_type: Option<String>,
    references: Option<Vec<Reference>>,
}

#[derive(Clone, PartialEq, Deserialize)]
struct Reference {
    subject: String,
    version: i64,
}

impl Registry {
    pub fn new(connection: &KafkaConnection, root: &Path) -> Result<Self> {
        let url = expanded(&connection.schema_registry)?;
        let url = url.context("Avro messages need a `schema_registry` in their connection")?;
        ensure!(
            !url.contains('@'),
            "give the registry's user as `schema_registry_username`, not in its address"
        );
        let password = expanded(&connection.schema_registry_password)?.unwrap_or_default();
        let basic =
            |user| format!("Basic {}", BASE64_STANDARD.encode(format!("{user}:{password}")));
        let authority = expanded(&connection.schema_registry_ca)?.map(|path| root.join(path));
        Ok(Registry {
            url: url.trim_end_matches('/').into(),
            authorization: expanded(&connection.schema_registry_username)?.map(basic),
            client: penstock_wire::http_client(authority.as_deref())?,
            schemas: HashMap::new(),
        })
    }

    /// A schema may be registered yet.
    pub fn forget_failures(&mut self) {
        let is_full = self.schemas.len() > MAX_SCHEMAS_KEPT;
        self.schemas.retain(|_, schema| schema.is_ok() && !is_full);
    }

    /// The outer error is the registry's, and passes. The inner one is the message's.
    pub fn write_json(&mut self, message: &[u8], json: &mut Vec<u8>) -> Result<Result<(), String>> {
        let Some((id, record)) = message.strip_prefix(&[0]).and_then(|it| it.split_first_chunk())
        else {
            return Ok(Err(
                "not Avro in Confluent's framing, which starts with a zero byte and a schema's id"
                    .into(),
            ));
        };
        let id = u32::from_be_bytes(*id);
        if !self.schemas.contains_key(&id) {
            let schema =
                self.schema(id).with_context(|| format!("the schema registry at {}", self.url))?;
            self.schemas.insert(id, schema);
        }
        json.clear();
        Ok(self.schemas[&id].as_ref().map_err(String::clone).and_then(|schema| {
            schema
                .write_json(record, json)
                .map_err(|why| format!("not a record of the Avro schema {id}: {why}"))
        }))
    }

    fn schema(&self, id: u32) -> Result<Result<AvroSchema, String>> {
        let Some(root) = self.get(&format!("schemas/ids/{id}"))? else {
            return Ok(Err(format!("the registry has no schema {id}")));
        };
        if let Some(other) = root.schema_type.as_ref().filter(|it| *it != "AVRO") {
            return Ok(Err(format!("the schema {id} is {other}, not Avro")));
        }
        let mut referenced = Vec::new();
        self.gather(&root, &mut Vec::new(), &mut referenced)?;
        Ok(AvroSchema::parse(&root.schema, &referenced))
    }

    /// Adds the schemas that `schema` refers to, each after those that it refers to in turn.
    fn gather(
        &self,
        schema: &Registered,
        seen: &mut Vec<Reference>,
        texts: &mut Vec<String>,
    ) -> Result<()> {
        for reference @ Reference { subject, version } in schema.references.iter().flatten() {
            if !seen.contains(reference) {
                ensure!(
                    seen.len() < MAX_REFERENCES,
                    "a schema refers to over {MAX_REFERENCES} others"
                );
                seen.push(reference.clone());
                let subject_in_path = utf8_percent_encode(subject, NON_ALPHANUMERIC);
                let found = self
                    .get(&format!("subjects/{subject_in_path}/versions/{version}?deleted=true"))?;
                let found =
                    found.with_context(|| format!("it lacks version {version} of `{subject}`"))?;
                self.gather(&found, seen, texts)?;
                texts.push(found.schema);
            }
        }
        Ok(())
    }

    fn get(&self, path: &str) -> Result<Option<Registered>> {
        const SCHEMA_NOT_FOUND: i64 = 40403;
        let mut request = self.client.get(format!("{}/{path}", self.url));
        if let Some(authorization) = &self.authorization {
            request = request.header("Authorization", authorization);
        }
        let mut response = request.call()?;
        let body = response.body_mut().read_to_vec()?;
        if response.status().is_success() {
            return Ok(Some(serde_json::from_slice(&body).context("its answer is not a schema")?));
        }
        // A plain 404 may be from a wrong address, which must not turn a topic into rejects.
        match serde_json::from_slice::<serde_json::Value>(&body) {
            Ok(failure) if failure["error_code"] == SCHEMA_NOT_FOUND => Ok(None),
            _ => bail!("it answers {}", response.status()),
        }
    }
}
