//! The commands that browse.

use std::collections::BTreeSet;
use std::sync::Arc;

use anyhow::{Result, bail};
use arrow::array::{ArrayRef, Int32Array, RecordBatch, StringArray};
use arrow::datatypes::{Field, Metadata, Schema};
use arrow_flight::sql::metadata::SqlInfoDataBuilder;
use arrow_flight::sql::{Command, CommandGetPrimaryKeys, SqlInfo};
use penstock_pgcatalog::DATABASE;
use penstock_project::{Listed, ListedColumn};
use penstock_render::plain_schema;

const REMARKS: &str = "ARROW:FLIGHT:SQL:REMARKS";

pub(super) fn answer(command: Command, relations: &[Listed]) -> Result<RecordBatch> {
    Ok(match command {
        Command::CommandGetCatalogs(asked) => {
            let mut rows = asked.into_builder();
            rows.append(DATABASE);
            rows.build()?
        }
        Command::CommandGetDbSchemas(asked) => {
            let (mut rows, schemas) =
                (asked.into_builder(), relations.iter().map(|it| &it.name.schema));
            BTreeSet::from_iter(schemas).into_iter().for_each(|it| rows.append(DATABASE, it));
            rows.build()?
        }
        Command::CommandGetTableTypes(asked) => {
            let mut rows = asked.into_builder();
            ["TABLE", "VIEW"].into_iter().for_each(|it| rows.append(it));
            rows.build()?
        }
        Command::CommandGetTables(asked) => {
            let mut rows = asked.into_builder();
            for Listed { name, query, columns, .. } in relations {
                let schema = plain_schema(&Schema::new(Vec::from_iter(columns.iter().map(field))));
                rows.append(
                    DATABASE,
                    &name.schema,
                    &name.name,
                    if query.is_some() { "VIEW" } else { "TABLE" },
                    &schema,
                )?;
            }
            rows.build()?
        }
        Command::CommandGetPrimaryKeys(asked) => primary_keys(&asked, relations)?,
        Command::CommandGetSqlInfo(asked) => {
            let mut facts = SqlInfoDataBuilder::new();
            facts.append(SqlInfo::FlightSqlServerName, "Penstock");
            facts.append(SqlInfo::FlightSqlServerVersion, env!("CARGO_PKG_VERSION"));
            facts.append(SqlInfo::FlightSqlServerArrowVersion, arrow::ARROW_VERSION);
            facts.append(SqlInfo::FlightSqlServerReadOnly, true);
            facts.append(SqlInfo::FlightSqlServerSql, true);
            facts.append(SqlInfo::FlightSqlServerTransaction, 0i32);
            facts.append(SqlInfo::SqlIdentifierQuoteChar, "\"");
            asked.into_builder(&facts.build()?).build()?
        }
        other => bail!("Penstock does not support {}", other.type_url()),
    })
}

fn field(column: &ListedColumn) -> Field {
    let remarks = Metadata::from_iter(column.comment.iter().map(|it| (REMARKS, it)));
    Field::new(&column.name, column.kind.clone(), !column.not_null).with_metadata(remarks)
}

fn primary_keys(asked: &CommandGetPrimaryKeys, relations: &[Listed]) -> Result<RecordBatch> {
    let is_asked = |it: &&Listed| {
        it.name.name == asked.table
            && asked.db_schema.as_ref().is_none_or(|schema| *schema == it.name.schema)
    };
    let keys = relations
        .iter()
        .filter(is_asked)
        .flat_map(|it| it.key.iter().zip(1..).map(move |(at, number)| (it, *at, number)));
    let keys: Vec<_> = keys.collect();
    let texts = |text: fn(&Listed, usize) -> String| -> ArrayRef {
        Arc::new(StringArray::from_iter_values(keys.iter().map(|it| text(it.0, it.1))))
    };
    Ok(RecordBatch::try_from_iter_with_nullable([
        ("catalog_name", texts(|_, _| DATABASE.into()), true),
        ("db_schema_name", texts(|it, _| it.name.schema.clone()), true),
        ("table_name", texts(|it, _| it.name.name.clone()), false),
        ("column_name", texts(|it, at| it.columns[at].name.clone()), false),
        ("key_name", texts(|it, _| format!("{}_pkey", it.name.name)), true),
        ("key_sequence", Arc::new(Int32Array::from_iter_values(keys.iter().map(|it| it.2))), false),
    ])?)
}
