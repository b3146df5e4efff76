//! `information_schema`, and the views of `pg_catalog` that are like it.

use penstock_render::postgres::{Scalar, Type};

use crate::tables::table;
use crate::value::{Table, Value};
use crate::{DATABASE, Database};

const EMPTY: &str = "check_constraints column_privileges constraint_column_usage domains parameters \
    referential_constraints role_table_grants routines sequences table_privileges triggers";

/// Its precision, the base of that, and its scale.
fn digits(kind: Type) -> Option<(i32, i32, Option<i32>)> {
    match kind.scalar {
        _ if kind.is_array => None,
        Scalar::Int2 | Scalar::Int4 | Scalar::Int8 => {
            Some((8 * i32::from(kind.size()), 2, Some(0)))
        }
        Scalar::Float4 => Some((24, 2, None)),
        Scalar::Float8 => Some((53, 2, None)),
        _ => kind.precision_and_scale().map(|(precision, scale)| (precision, 10, Some(scale))),
    }
}

pub fn table(database: &Database, name: &str) -> Option<Table> {
    let (views, tables): (Vec<_>, Vec<_>) = database.entries().partition(|it| it.is_view());
    let user = &database.user;
    Some(match name.strip_prefix("information_schema.").ok_or(name) {
        Err("pg_tables") => table!(it in tables =>
            schemaname: &it.1.name.schema, tablename: &it.1.name.name, tableowner: user, tablespace: (),
            hasindexes: !it.1.key.is_empty(), hasrules: false, hastriggers: false, rowsecurity: false),
        Err("pg_views") => table!(it in views =>
            schemaname: &it.1.name.schema, viewname: &it.1.name.name, viewowner: user, definition: it.1.query.as_ref()),
        Err("pg_indexes") => table!(it in database.keyed() =>
            schemaname: &it.1.name.schema, tablename: &it.1.name.name, indexname: it.key_name(), tablespace: (),
            indexdef: it.index_sql()),
        Ok("schemata") => {
            table!((_, name) in database.schemas() => catalog_name: DATABASE, schema_name: name, schema_owner: user)
        }
        Ok("tables") => table!(it in database.entries() =>
            table_catalog: DATABASE, table_schema: &it.1.name.schema, table_name: &it.1.name.name,
            table_type: if it.is_view() { "VIEW" } else { "BASE TABLE" }, is_insertable_into: "NO"),
        Ok("views") => table!(it in views =>
            table_catalog: DATABASE, table_schema: &it.1.name.schema, table_name: &it.1.name.name,
            view_definition: it.1.query.as_ref(), is_updatable: "NO"),
        Ok("columns") => table!((entry, number, it, kind) in database.columns() =>
            table_catalog: DATABASE, table_schema: &entry.1.name.schema, table_name: &entry.1.name.name,
            column_name: &it.name, ordinal_position: number, column_default: (),
            is_nullable: if it.not_null { "NO" } else { "YES" },
            data_type: if kind.is_array { "ARRAY".into() } else { Type::from(kind.scalar).to_string() },
            character_maximum_length: (), numeric_precision: digits(kind).map(|it| it.0),
            numeric_precision_radix: digits(kind).map(|it| it.1), numeric_scale: digits(kind).and_then(|it| it.2),
            datetime_precision: (kind == Scalar::Timestamptz.into()).then_some(6), udt_catalog: DATABASE,
            udt_schema: "pg_catalog", udt_name: kind.catalog_name(), is_identity: "NO", is_generated: "NEVER"),
        Ok("table_constraints") => table!(it in database.keyed() =>
            constraint_catalog: DATABASE, constraint_schema: &it.1.name.schema, constraint_name: it.key_name(),
            table_catalog: DATABASE, table_schema: &it.1.name.schema, table_name: &it.1.name.name,
            constraint_type: "PRIMARY KEY"),
        Ok("key_column_usage") => {
            let keys =
                database.keyed().flat_map(|it| it.key_columns().zip(1..).map(move |key| (it, key)));
            table!((it, (column, number)) in keys =>
                constraint_catalog: DATABASE, constraint_schema: &it.1.name.schema, constraint_name: it.key_name(),
                table_catalog: DATABASE, table_schema: &it.1.name.schema, table_name: &it.1.name.name,
                column_name: column, ordinal_position: Value::Int(number))
        }
        Ok(other) if EMPTY.split(' ').any(|it| it == other) => Table::default(),
        _ => return None,
    })
}
