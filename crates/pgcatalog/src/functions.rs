//! The functions that give one value for each row, and casts.

use anyhow::{Context, Result, bail};
use penstock_project::{Name, quote};
use penstock_render::postgres::Type;

use crate::Database;
use crate::tables::{self, Entry, PG_CLASS};
use crate::value::Value;

/// Whether a query that calls it is for this crate, even if it reads no table.
pub fn is_of_catalog(function: &str) -> bool {
    let named = "current_schemas current_setting format_type to_regclass to_regtype";
    function.starts_with("pg_")
        || ["_description", "_privilege"].iter().any(|it| function.ends_with(it))
        || named.split(' ').any(|it| it == function)
}

impl Entry<'_> {
    fn key_sql(self) -> String {
        Vec::from_iter(self.key_columns().map(|it| quote(it))).join(", ")
    }

    pub fn index_sql(self) -> String {
        let (index, Name { schema, name }) = (quote(&self.key_name()), &self.1.name);
        format!(
            "CREATE UNIQUE INDEX {index} ON {}.{} USING btree ({})",
            quote(schema),
            quote(name),
            self.key_sql()
        )
    }
}

fn size_in_words(bytes: i64) -> String {
    let units = ["bytes", "kB", "MB", "GB", "TB"].into_iter().zip((0..).step_by(10));
    let (unit, shift) =
        units.take_while(|it| it.1 == 0 || bytes >> it.1 >= 10).last().unwrap_or_default();
    format!("{} {unit}", (bytes as f64 / (1i64 << shift) as f64).round())
}

fn type_of(value: &Value) -> Option<Type> {
    match value.int() {
        Some(oid) => Type::with_oid(oid.try_into().ok()?),
        None => {
            let name = value.text()?;
            Type::all().find(|it| it.catalog_name() == *name || it.to_string() == *name)
        }
    }
}

fn regtype(value: &Value) -> Option<Value> {
    type_of(value).map(|it| Value::Named(it.oid().into(), it.to_string().into()))
}

impl Database {
    /// The relation that a name means under the search path.
    fn find(&self, schema: Option<&str>, name: &str) -> Option<Entry<'_>> {
        let within = |schema: &str| {
            self.entries().find(|it| it.1.name.schema == schema && it.1.name.name == name)
        };
        schema.map_or_else(|| self.search_path.iter().find_map(|it| within(it)), within)
    }

    fn is_visible(&self, entry: Entry) -> bool {
        self.find(None, &entry.1.name.name).is_some_and(|it| it.0 == entry.0)
    }

    /// By its oid or its name.
    fn relation(&self, value: &Value) -> Option<Entry<'_>> {
        if let Some(oid) = value.int() {
            return self.entry(oid);
        }
        let text = value.text()?;
        let part = |it: &str| {
            if it.starts_with('"') { it.trim_matches('"').into() } else { it.to_lowercase() }
        };
        match text.split_once('.') {
            Some((schema, name)) => self.find(Some(&part(schema)), &part(name)),
            None => self.find(None, &part(&text)),
        }
    }

    fn regclass(&self, value: &Value) -> Option<Value> {
        let text = value.text()?;
        let own = text.trim_start_matches("pg_catalog.");
        if tables::exists(own) {
            return Some(Value::Named(if own == "pg_class" { PG_CLASS } else { 0 }, own.into()));
        }
        let entry = self.relation(value)?;
        let oid = value.int().unwrap_or(entry.0);
        let name =
            quote(&if oid == entry.0 { entry.1.name.name.clone() } else { entry.key_name() });
        let shown = if self.is_visible(entry) {
            name
        } else {
            format!("{}.{name}", quote(&entry.1.name.schema))
        };
        Some(Value::Named(oid, shown.into()))
    }

    /// `kind` is in lower case.
    pub(crate) fn cast(&self, value: Value, kind: &str) -> Result<Value> {
        let cast = match kind.trim_start_matches("pg_catalog.") {
            _ if value.is_null() => return Ok(value),
            kind if kind.ends_with("[]") => {
                value.elements().map(|(first, all)| Value::Array(first, all))
            }
            "regclass" => self.regclass(&value).or(value.int().map(Value::Int)),
            "regtype" => regtype(&value).or(value.int().map(Value::Int)),
            "regnamespace" => {
                let is_it = |it: &(i64, &str)| {
                    value.int() == Some(it.0) || value.text().as_deref() == Some(it.1)
                };
                self.schemas().into_iter().find(is_it).map(|it| Value::Named(it.0, it.1.into()))
            }
            "oid" | "smallint" | "integer" | "bigint" | "int" | "int2" | "int4" | "int8" => {
                value.int().map(Value::Int)
            }
            "bool" | "boolean" => value.truth().map(Value::Bool),
            _ => value.text().map(Value::Text),
        };
        cast.with_context(|| format!("`{}` is no {kind}", value.text().unwrap_or_default()))
    }

    pub(crate) fn call(&self, function: &str, arguments: &[Value]) -> Result<Value> {
        let given = |at: usize| arguments.get(at).cloned().unwrap_or_default();
        let (text, int) = (|at| given(at).text(), |at| given(at).int());
        let relation = || self.relation(&given(0));
        let size = |it: Entry| it.1.size.map_or(0, |it| it.1 as i64);
        Ok(match function {
            _ if let Some(text) = self.session_value(function) => text.into(),
            "current_schemas" => {
                let implicit = (given(0).truth() == Some(true)).then_some("pg_catalog");
                let all = implicit.into_iter().chain(self.search_path.iter().map(String::as_str));
                Vec::from_iter(all.map(Value::from)).into()
            }
            "current_setting" => {
                text(0).and_then(|it| self.settings.get(&it.to_lowercase())).into()
            }
            "pg_get_userbyid" => self.user.as_str().into(),
            "pg_encoding_to_char" | "getdatabaseencoding" | "pg_client_encoding" => "UTF8".into(),
            "pg_backend_pid" => i64::from(std::process::id()).into(),
            "pg_is_in_recovery"
            | "pg_relation_is_publishable"
            | "pg_is_other_temp_schema"
            | "pg_has_role" => false.into(),
            "pg_table_is_visible" => relation().map(|it| self.is_visible(it)).into(),
            "pg_type_is_visible" | "pg_function_is_visible" | "pg_collation_is_visible" => {
                true.into()
            }
            _ if function.ends_with("_privilege") => {
                let asked =
                    arguments.last().and_then(Value::text).unwrap_or_default().to_lowercase();
                ["select", "usage", "connect"].iter().any(|it| asked.contains(it)).into()
            }
            "to_regclass" => self.regclass(&given(0)).into(),
            "to_regtype" => regtype(&given(0)).into(),
            "format_type" => {
                let modifier = int(1).map_or(-1, |it| it as i32);
                type_of(&given(0)).map(|it| Type { modifier, ..it }.to_string()).into()
            }
            "obj_description" => relation()
                .filter(|it| Some(it.0) == int(0))
                .and_then(|it| it.1.comment.as_ref())
                .into(),
            "col_description" => {
                let at = int(1).and_then(|it| usize::try_from(it).ok()?.checked_sub(1));
                relation().and_then(|it| it.1.columns.get(at?)?.comment.as_ref()).into()
            }
            "pg_get_viewdef" => relation().and_then(|it| it.1.query.as_ref()).into(),
            "pg_get_constraintdef" => {
                relation().map(|it| format!("PRIMARY KEY ({})", it.key_sql())).into()
            }
            "pg_get_indexdef" => match int(1).unwrap_or(0) {
                ..=0 => relation().map(Entry::index_sql).into(),
                number => relation()
                    .and_then(|it| it.key_columns().nth(number as usize - 1))
                    .map(|it| quote(it))
                    .into(),
            },
            "pg_table_size" | "pg_relation_size" | "pg_total_relation_size" => {
                relation().map(size).into()
            }
            "pg_database_size" => self.entries().map(size).sum::<i64>().into(),
            "pg_size_pretty" => int(0).map(size_in_words).into(),
            "current_schema"
            | "shobj_description"
            | "pg_get_expr"
            | "pg_get_serial_sequence"
            | "pg_get_partkeydef"
            | "pg_my_temp_schema"
            | "pg_tablespace_location" => Value::Null,
            _ => plain(function, arguments)?,
        })
    }
}

/// Those that know nothing of the database.
fn plain(function: &str, arguments: &[Value]) -> Result<Value> {
    let given = |at: usize| arguments.get(at).cloned().unwrap_or_default();
    let (text, array) = (|at| given(at).text(), || given(0).elements());
    let joined = |all: &[Value], between: &str| {
        Vec::from_iter(all.iter().filter_map(Value::text)).join(between)
    };
    // Only these can give far more than they take.
    let sizes = arguments.iter().map(|it| it.text().map_or(1, |it| it.len().max(1)));
    if matches!(function, "replace" | "array_to_string")
        && sizes.fold(1, usize::saturating_mul) > 1 << 28
    {
        bail!("the result of {function}() would be too long");
    }
    Ok(match function {
        "coalesce" => arguments.iter().find(|it| !it.is_null()).cloned().into(),
        "nullif" => {
            Some(given(0)).filter(|it| it.compare(&given(1)).is_none_or(|it| it.is_ne())).into()
        }
        "lower" => text(0).map(|it| it.to_lowercase()).into(),
        "upper" => text(0).map(|it| it.to_uppercase()).into(),
        "length" | "char_length" => text(0).map(|it| it.chars().count()).into(),
        "quote_ident" => text(0).map(|it| quote(&it)).into(),
        "concat" => joined(arguments, "").into(),
        "replace" => {
            text(0).zip(text(1)).zip(text(2)).map(|((it, old), new)| it.replace(&*old, &new)).into()
        }
        "array_to_string" => {
            array().zip(text(1)).map(|((_, all), between)| joined(&all, &between)).into()
        }
        "array_lower" => array().map(|it| it.0).into(),
        "array_upper" => array().map(|(first, all)| first + all.len() as i64 - 1).into(),
        "array_length" | "cardinality" => array().map(|it| it.1.len()).into(),
        "array_position" => array()
            .and_then(|(first, all)| {
                (first..).zip(all.iter()).find(|it| it.1.key() == given(1).key()).map(|it| it.0)
            })
            .into(),
        _ => bail!("the function {function} is not supported in a query of the catalog"),
    })
}
