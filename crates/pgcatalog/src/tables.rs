//! The tables of `pg_catalog`. A column that is not here reads as NULL.

use std::collections::BTreeSet;

use penstock_project::{Listed, ListedColumn};
use penstock_render::postgres::{Scalar, Type};

use crate::value::{Table, Value};
use crate::{DATABASE, Database, standard};

/// A table with a row for each item.
macro_rules! table {
    ($item:pat in $items:expr => $($name:ident: $value:expr),* $(,)?) => {
        Table::new([$(stringify!($name)),*], $items.into_iter().map(|$item| vec![$(Value::from($value)),*]))
    };
}
pub(crate) use table;

const FILLED: &str = "pg_am pg_attribute pg_class pg_constraint pg_database pg_description pg_index pg_indexes \
    pg_namespace pg_roles pg_settings pg_tables pg_tablespace pg_type pg_user pg_views";
/// Penstock has nothing of what these list.
const EMPTY: &str = "pg_aggregate pg_attrdef pg_auth_members pg_authid pg_available_extensions pg_cast pg_collation \
    pg_cursors pg_default_acl pg_depend pg_enum pg_event_trigger pg_extension pg_foreign_data_wrapper pg_foreign_server \
    pg_foreign_table pg_inherits pg_language pg_locks pg_matviews pg_opclass pg_operator pg_partitioned_table pg_policy \
    pg_prepared_statements pg_proc pg_publication pg_publication_namespace pg_publication_rel pg_range pg_rewrite \
    pg_sequence pg_sequences pg_shdescription pg_stat_activity pg_stat_all_tables pg_stat_user_tables pg_statio_user_tables \
    pg_statistic_ext pg_stats pg_timezone_names pg_trigger";

pub const PG_CLASS: i64 = 1259;
const PG_CATALOG: i64 = 11;
const OWNER: i64 = 10;
const HEAP: i64 = 2;
const BTREE: i64 = 403;
const TABLESPACE: i64 = 1663;
const DEFAULT_COLLATION: i64 = 100;
const FIRST_SCHEMA: i64 = 16_384;
const FIRST_RELATION: i64 = 1 << 20;

pub fn exists(name: &str) -> bool {
    FILLED.split(' ').chain(EMPTY.split(' ')).any(|it| it == name)
}

/// A relation with its oid. Its key's index has the next one, and the constraint the one after.
#[derive(Clone, Copy)]
pub struct Entry<'a>(pub i64, pub &'a Listed);

impl<'a> Entry<'a> {
    pub fn is_view(self) -> bool {
        self.1.query.is_some()
    }

    pub fn key_name(self) -> String {
        format!("{}_pkey", self.1.name.name)
    }

    pub fn key_columns(self) -> impl Iterator<Item = &'a String> {
        self.1.key.iter().map(|at| &self.1.columns[*at].name)
    }

    fn key_numbers(self, first: i64) -> Value {
        Value::Array(first, self.1.key.iter().map(|at| (at + 1).into()).collect())
    }
}

impl Database {
    pub(crate) fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        (FIRST_RELATION..).step_by(3).zip(&self.relations).map(|(oid, it)| Entry(oid, it))
    }

    pub(crate) fn keyed(&self) -> impl Iterator<Item = Entry<'_>> {
        self.entries().filter(|it| !it.1.key.is_empty())
    }

    /// The relation that has this oid, or whose key has.
    pub(crate) fn entry(&self, oid: i64) -> Option<Entry<'_>> {
        let at = usize::try_from(oid.checked_sub(FIRST_RELATION)?).ok()? / 3;
        Some(Entry(FIRST_RELATION + 3 * at as i64, self.relations.get(at)?))
    }

    /// Each with its number, counted from 1.
    pub(crate) fn columns(&self) -> impl Iterator<Item = (Entry<'_>, usize, &ListedColumn, Type)> {
        self.entries().flat_map(|entry| {
            entry
                .1
                .columns
                .iter()
                .zip(1..)
                .map(move |(it, number)| (entry, number, it, Type::of(&it.kind)))
        })
    }

    pub(crate) fn schemas(&self) -> Vec<(i64, &str)> {
        let own: BTreeSet<&str> =
            self.relations.iter().map(|it| it.name.schema.as_str()).chain(["public"]).collect();
        [(PG_CATALOG, "pg_catalog"), (13_000, "information_schema")]
            .into_iter()
            .chain((FIRST_SCHEMA..).zip(own))
            .collect()
    }

    pub(crate) fn table(&self, name: &str) -> Option<Table> {
        let schemas = self.schemas();
        let schema =
            |entry: Entry| schemas.iter().find(|it| it.1 == entry.1.name.schema).map(|it| it.0);
        Some(match name {
            "pg_namespace" => {
                table!((oid, name) in schemas => oid: oid, nspname: name, nspowner: OWNER, nspacl: ())
            }
            "pg_class" => {
                let relations = self.entries().map(|it| match it.is_view() {
                    true => (it, it.0, it.1.name.name.clone(), "v", 0),
                    false => (it, it.0, it.1.name.name.clone(), "r", HEAP),
                });
                let indexes = self.keyed().map(|it| (it, it.0 + 1, it.key_name(), "i", BTREE));
                table!((it, oid, name, kind, method) in relations.chain(indexes) =>
                    oid: oid, relname: name, relnamespace: schema(it), reltype: 0, reloftype: 0, relowner: OWNER,
                    relam: method, reltablespace: 0, relpages: 0, reltuples: it.1.size.map_or(-1, |it| it.0 as i64),
                    reltoastrelid: 0, relhasindex: kind == "r" && !it.1.key.is_empty(), relisshared: false,
                    relpersistence: "p", relkind: kind, relnatts: it.1.columns.len(), relchecks: 0,
                    relhasrules: false, relhastriggers: false, relhassubclass: false, relrowsecurity: false,
                    relforcerowsecurity: false, relispopulated: true, relreplident: if kind == "r" { "d" } else { "n" },
                    relispartition: false, relacl: (), reloptions: ())
            }
            "pg_attribute" => table!((entry, number, it, kind) in self.columns() =>
                attrelid: entry.0, attname: &it.name, atttypid: i64::from(kind.oid()), attstattarget: -1,
                attlen: i32::from(kind.size()), attnum: number, attndims: i32::from(kind.is_array),
                atttypmod: kind.modifier, attstorage: storage(kind), attcompression: "", attnotnull: it.not_null,
                atthasdef: false, attidentity: "", attgenerated: "", attisdropped: false, attislocal: true,
                attinhcount: 0, attcollation: collation(kind), attacl: (), attoptions: ()),
            "pg_type" => types(),
            "pg_description" => {
                let of_relations = self.entries().map(|it| (it.0, 0, &it.1.comment));
                let all =
                    of_relations.chain(self.columns().map(|it| (it.0.0, it.1, &it.2.comment)));
                table!((oid, number, text) in all.filter(|it| it.2.is_some()) =>
                    objoid: oid, classoid: PG_CLASS, objsubid: number, description: text.as_ref())
            }
            "pg_index" => table!(it in self.keyed() =>
                indexrelid: it.0 + 1, indrelid: it.0, indnatts: it.1.key.len(), indnkeyatts: it.1.key.len(),
                indisunique: true, indnullsnotdistinct: false, indisprimary: true, indisexclusion: false,
                indimmediate: true, indisclustered: false, indisvalid: true, indisready: true, indislive: true,
                indisreplident: false, indkey: it.key_numbers(0),
                indoption: Value::Array(0, it.key_columns().map(|_| 0.into()).collect())),
            "pg_constraint" => table!(it in self.keyed() =>
                oid: it.0 + 2, conname: it.key_name(), connamespace: schema(it), contype: "p", condeferrable: false,
                condeferred: false, convalidated: true, conrelid: it.0, contypid: 0, conindid: it.0 + 1,
                conparentid: 0, confrelid: 0, conislocal: true, conkey: it.key_numbers(1)),
            "pg_am" => table!((oid, name, kind) in [(HEAP, "heap", "t"), (BTREE, "btree", "i")] =>
                oid: oid, amname: name, amtype: kind),
            "pg_database" => table!(() in [()] =>
                oid: 5, datname: DATABASE, datdba: OWNER, encoding: 6, datlocprovider: "c", datistemplate: false,
                datallowconn: true, datconnlimit: -1, dattablespace: TABLESPACE, datcollate: "C", datctype: "C"),
            "pg_tablespace" => {
                table!(() in [()] => oid: TABLESPACE, spcname: "pg_default", spcowner: OWNER)
            }
            "pg_roles" => table!(() in [()] =>
                oid: OWNER, rolname: &self.user, rolsuper: false, rolinherit: true, rolcreaterole: false,
                rolcreatedb: false, rolcanlogin: true, rolreplication: false, rolconnlimit: -1, rolbypassrls: false),
            "pg_user" => {
                table!(() in [()] => usename: &self.user, usesysid: OWNER, usecreatedb: false, usesuper: false)
            }
            "pg_settings" => table!((name, value) in &self.settings => name: name, setting: value),
            _ if EMPTY.split(' ').any(|it| it == name) => Table::default(),
            _ => standard::table(self, name)?,
        })
    }
}

fn storage(kind: Type) -> &'static str {
    match kind.size() {
        0.. => "p",
        _ if kind.scalar == Scalar::Numeric && !kind.is_array => "m",
        _ => "x",
    }
}

fn collation(kind: Type) -> i64 {
    if kind.scalar == Scalar::Text { DEFAULT_COLLATION } else { 0 }
}

fn types() -> Table {
    let own = Type::all().map(|it| {
        let [element, array] =
            [false, true].map(|is_array| i64::from(Type { is_array, ..it }.oid()));
        let (element, array) = if it.is_array { (element, 0) } else { (0, array) };
        (
            i64::from(it.oid()),
            it.catalog_name(),
            i32::from(it.size()),
            element,
            array,
            collation(it),
        )
    });
    // No column has these, but drivers look them up.
    let others = [(19, "name", 64), (26, "oid", 4), (1043, "varchar", -1)];
    let others = others.map(|(oid, name, size)| (oid, name.to_owned(), size, 0, 0, 0));
    table!((oid, name, size, element, array, collation) in own.chain(others) =>
        oid: oid, typname: name, typnamespace: PG_CATALOG, typowner: OWNER, typlen: size, typtype: "b",
        typcategory: if element == 0 { "U" } else { "A" }, typisdefined: true, typdelim: ",", typrelid: 0,
        typelem: element, typarray: array, typinput: if element == 0 { "-" } else { "array_in" },
        typnotnull: false, typbasetype: 0, typtypmod: -1, typndims: 0, typcollation: collation)
}
