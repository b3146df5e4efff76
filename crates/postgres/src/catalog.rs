//! What a database says of its tables.

use anyhow::Result;
use penstock_project::ColumnType;
use serde::Deserialize;

use crate::client::{Address, Client, identifier, literal};

#[derive(Clone, Deserialize)]
pub struct SourceTable {
    pub(crate) oid: u32,
    pub schema: String,
    pub name: String,
    pub comment: Option<String>,
    pub(crate) is_partitioned: bool,
    pub(crate) file: u32,
    /// A partition that was made as one, so that all its rows are in the log.
    pub(crate) is_born_attached: bool,
    pub(crate) is_logged: bool,
    pub may_read: bool,
    pub(crate) hides_rows: bool,
    pub(crate) has_primary_key: bool,
    /// Changes carry the whole of the old row.
    pub(crate) has_full_identity: bool,
    pub columns: Vec<SourceColumn>,
    /// Those that hold after every single change, with the primary key first.
    pub unique_keys: Vec<UniqueKey>,
}

#[derive(Clone, Deserialize)]
pub struct UniqueKey {
    pub(crate) index: String,
    pub columns: Vec<String>,
    /// Deletes and changes of key carry these columns.
    pub(crate) is_identity: bool,
}

#[derive(Clone, Deserialize)]
pub struct SourceColumn {
    pub name: String,
    pub comment: Option<String>,
    pub(crate) number: i32,
    /// The last transaction to do so. It may have given it new values, even in the same type.
    pub(crate) altered_by: String,
    /// Beneath any domain, and for an array that of its elements.
    pub(crate) base: String,
    pub(crate) modifier: i32,
    pub(crate) is_array: bool,
    /// Between the elements of an array.
    pub(crate) delimiter: u8,
    pub(crate) is_nullable: bool,
    /// The log does not have its values.
    pub is_generated: bool,
}

/// A `numeric` that declares no scale is rounded to fit a column with at least this one.
pub(crate) const ROUNDED_SCALE: u8 = 18;

const TABLES: &str = "
    SELECT c.oid::bigint, n.nspname AS schema, c.relname AS name, obj_description(c.oid, 'pg_class') AS comment,
        c.relkind = 'p' AS is_partitioned, c.relpersistence = 'p' AS is_logged,
        has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(n.oid, 'USAGE') AS may_read,
        c.relfilenode::bigint AS file, c.relfilenode = c.oid AND EXISTS (SELECT FROM pg_inherits i, pg_type t
            WHERE i.inhrelid = c.oid AND t.oid = c.reltype AND i.xmin = t.xmin) AS is_born_attached,
        c.relreplident = 'f' AS has_full_identity, row_security_active(c.oid) AS hides_rows,
        EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary) AS has_primary_key,
        (SELECT coalesce(json_agg(json_build_object(
                'name', a.attname, 'comment', col_description(c.oid, a.attnum), 'number', a.attnum,
                'altered_by', a.xmin::text,
                'base', t.typname, 'modifier', b.modifier, 'is_array', b.is_array, 'delimiter', ascii(t.typdelim),
                'is_nullable', NOT a.attnotnull, 'is_generated', a.attgenerated <> '') ORDER BY a.attnum), '[]')
            FROM pg_attribute a CROSS JOIN LATERAL (
                WITH RECURSIVE layer(oid, modifier, is_array, depth) AS (
                    SELECT a.atttypid, a.atttypmod, false, 0 UNION ALL
                    SELECT coalesce(nullif(t.typbasetype, 0), t.typelem), greatest(modifier, t.typtypmod),
                        is_array OR t.typbasetype = 0, depth + 1
                    FROM layer JOIN pg_type t USING (oid)
                    WHERE t.typbasetype <> 0 OR NOT is_array AND t.oid = (SELECT typarray FROM pg_type WHERE oid = t.typelem))
                SELECT * FROM layer ORDER BY depth DESC LIMIT 1) b
            JOIN pg_type t ON t.oid = b.oid
            WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped) AS columns,
        (SELECT coalesce(json_agg(json_build_object(
                'index', (SELECT relname FROM pg_class WHERE oid = i.indexrelid),
                'is_identity', CASE c.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident ELSE false END,
                'columns', (SELECT json_agg(a.attname ORDER BY k.place)
                    FROM unnest(i.indkey::int2[]) WITH ORDINALITY k(number, place)
                    JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum = k.number WHERE k.place <= i.indnkeyatts))
                ORDER BY i.indisprimary DESC, i.indexrelid), '[]')
            FROM pg_index i WHERE i.indrelid = c.oid AND i.indisunique AND i.indimmediate AND i.indisvalid
                AND i.indpred IS NULL AND i.indexprs IS NULL) AS unique_keys
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p')";

/// Every table of the database's users, apart from partitions.
pub fn tables(address: &Address) -> Result<Vec<SourceTable>> {
    let own = "NOT c.relispartition AND c.relpersistence = 'p' AND n.nspname NOT IN ('pg_catalog', 'information_schema')";
    Client::connect(address, false)?.rows(&format!("{TABLES} AND {own} ORDER BY 2, 3"))
}

pub(crate) fn named<'a>(
    client: &mut Client,
    names: impl Iterator<Item = [&'a str; 2]>,
) -> Result<Vec<SourceTable>> {
    let names: Vec<String> = names.map(|it| format!("({})", it.map(literal).join(", "))).collect();
    client.rows(&format!("{TABLES} AND (n.nspname, c.relname) IN ({})", names.join(", ")))
}

/// The tables that hold its rows. Each has a replica identity of its own.
pub(crate) fn leaves(client: &mut Client, table: &SourceTable) -> Result<Vec<SourceTable>> {
    let leaves =
        format!("SELECT relid FROM pg_partition_tree({}::regclass) WHERE isleaf", table.oid);
    match table.is_partitioned {
        true => client.rows(&format!("{TABLES} AND c.oid IN ({leaves}) ORDER BY 2, 3")),
        false => Ok(vec![table.clone()]),
    }
}

impl SourceTable {
    pub fn sql_name(&self) -> String {
        format!("{}.{}", identifier(&self.schema), identifier(&self.name))
    }

    /// The columns that a copy can be keyed by, with no change to this table.
    pub fn key(&self) -> Option<&[String]> {
        let usable = self.unique_keys.iter().find(|it| it.is_identity || self.has_full_identity);
        usable.map(|it| &it.columns[..])
    }
}

impl SourceColumn {
    /// A `numeric` that declares no precision has room for most amounts.
    pub fn column_type(&self) -> ColumnType {
        let element = match (self.base.as_str(), self.modifier - 4) {
            ("bool", _) => ColumnType::Boolean,
            ("int2", _) => ColumnType::SmallInt,
            ("int4", _) => ColumnType::Int,
            ("int8" | "oid", _) => ColumnType::BigInt,
            ("float4", _) => ColumnType::Real,
            ("float8", _) => ColumnType::Double,
            ("numeric", ..0) => ColumnType::Decimal { precision: 38, scale: ROUNDED_SCALE },
            ("numeric", packed) if packed >> 16 <= 38 && packed & 0xffff <= packed >> 16 => {
                ColumnType::Decimal { precision: (packed >> 16) as u8, scale: packed as u8 }
            }
            ("json" | "jsonb", _) => ColumnType::Json,
            ("bytea", _) => ColumnType::Binary,
            ("date", _) => ColumnType::Date,
            ("timestamp" | "timestamptz", _) => ColumnType::Timestamp,
            _ => ColumnType::Text,
        };
        if self.is_array { ColumnType::Array(element.into()) } else { element }
    }
}
