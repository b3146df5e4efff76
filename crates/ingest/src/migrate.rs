//! What a changed `CREATE TABLE` asks of the stored rows. A change that could lose or falsify any
//! is refused.

mod rewrite;
mod widen;

use arrow::datatypes::Field;
use penstock_project::{Column, ColumnType, Member, Site, Table, hidden};
use penstock_store::{DataFile, Extras, Snapshot, TableSpec, type_name};

pub use rewrite::Rewritten;
pub use widen::{widen, widens};

/// For one of the Delta tables that hold a table's columns.
pub struct Migration<'a> {
    table: &'a Table,
    stored: &'a Snapshot,
    declared: &'a TableSpec,
    /// For each declared column, the stored one that it continues.
    origins: Vec<Option<&'a Field>>,
}

/// Where a definition does not fit the stored rows, why, and what to do.
pub struct Misfit<'a> {
    pub site: &'a Site,
    pub why: String,
    pub help: Option<String>,
}

/// Values to take out of `_extra`.
struct Fill {
    column: usize,
    member: Member,
    /// It adds fields to a STRUCT. Otherwise it is for the rows that have no value.
    is_partial: bool,
}

impl<'a> Migration<'a> {
    pub fn new(
        table: &'a Table,
        stored: &'a Snapshot,
        declared: &'a TableSpec,
    ) -> Result<Self, Misfit<'a>> {
        let fields = stored.spec.schema.fields();
        let named = |name: &str| fields.iter().find(|it| it.name() == name).map(|it| &**it);
        let renamed = |column: &Column| {
            let former =
                column.member.aliases.first().filter(|_| named(&column.member.name).is_none())?;
            let found = named(former).or_else(|| named(&former.to_lowercase()));
            found.filter(|it| !hidden::ALL.contains(&it.name().as_str()))
        };
        let mut origins: Vec<Option<&Field>> = Vec::new();
        for column in &table.columns {
            // A name that a rename has freed belongs to a new column.
            let is_kept =
                |it: &&Field| table.columns.iter().all(|other| renamed(other) != Some(*it));
            origins.push(renamed(column).or(named(&column.member.name).filter(is_kept)));
        }
        let migration = Migration { table, stored, declared, origins };
        migration.check().map(|()| migration)
    }

    fn columns(&self) -> impl Iterator<Item = (&'a Column, &'a Field, Option<&'a Field>)> {
        let declared = self.table.columns.iter().zip(self.declared.schema.fields());
        declared
            .zip(self.origins.clone())
            .map(|((column, field), origin)| (column, &**field, origin))
    }

    fn check(&self) -> Result<(), Misfit<'a>> {
        let misfit = |site, why: String, help: Option<&str>| {
            Err(Misfit { site, why, help: help.map(String::from) })
        };
        let (site, stored) = (&self.table.site, &self.stored.spec);
        let name_now = |name: &String| {
            let continued = self.columns().find(|(.., it)| it.is_some_and(|it| it.name() == name));
            continued.map_or(name.clone(), |(_, field, _)| field.name().clone())
        };
        if !stored.key.iter().map(name_now).eq(self.declared.key.iter().cloned()) {
            return misfit(site, "the primary key has changed".into(), None);
        }
        let is_gone = |field: &&Field| {
            !self.origins.contains(&Some(field))
                && self.declared.schema.index_of(field.name()).is_err()
        };
        if let Some(gone) = stored.schema.fields().iter().map(|it| &**it).find(is_gone) {
            let help = format!(
                "if it has a new name, write WITH (renamed_from = '{}') after that column's type",
                gone.name()
            );
            return misfit(
                site,
                format!("the column `{}` is no longer declared", gone.name()),
                Some(&help),
            );
        }
        if stored.time.as_ref().map(name_now) != self.declared.time {
            return misfit(site, "the time column has changed".into(), None);
        }
        for (column, field, origin) in self.columns() {
            let name = field.name();
            match origin.map(Field::data_type) {
                Some(before) if let Err(why) = widens(before, field.data_type()) => {
                    let help = &format!(
                        "keep this column, and add another: {kind} GENERATED ALWAYS AS (TRY_CAST({} AS {kind}))",
                        column.member.sql_name(),
                        kind = column.member.kind
                    );
                    return misfit(
                        &column.site,
                        format!("`{name}` is stored as {}, and {why}", type_name(before)),
                        Some(help),
                    );
                }
                Some(before)
                    if self.declared.key.contains(name)
                        && before.is_numeric() != field.data_type().is_numeric() =>
                {
                    return misfit(
                        &column.site,
                        format!("the key `{name}` would sort another way"),
                        None,
                    );
                }
                None if column.not_null && !is_computed(column) => {
                    let help =
                        "give it a DEFAULT; or add it without NOT NULL, which can follow later";
                    return misfit(
                        &column.site,
                        format!("earlier rows would have no value for `{name}`"),
                        Some(help),
                    );
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// In words.
    pub fn changes(&self) -> Vec<String> {
        let (extras, mut changes) = (self.stored.extras(), Vec::new());
        for (column, field, origin) in self.columns() {
            let name = field.name();
            let Some(before) = origin else {
                let own = extras.0.iter().filter(|(key, _)| is_for(key, &column.member));
                changes.push(match own.map(|(_, count)| count).sum::<u64>() {
                    found @ 1.. if !self.table.is_keyed() && column.generated.is_none() => {
                        format!("add the column {name}, filled from `_extra` where {found} earlier rows have it")
                    }
                    _ if self.table.is_its_files() => format!("add the column {name}, filled from the table's files"),
                    _ if is_computed(column) => format!("add the column {name}, computed for earlier rows"),
                    _ => format!("add the column {name}, NULL in earlier rows"),
                });
                continue;
            };
            if before.name() != name {
                changes.push(format!("rename the column {} to {name}", before.name()));
            }
            if before.data_type() != field.data_type() {
                changes.push(format!(
                    "widen {name} from {} to {}",
                    type_name(before.data_type()),
                    column.member.kind
                ));
            }
        }
        changes
    }

    /// The columns whose values a reader may now find different.
    pub fn altered(&self) -> impl Iterator<Item = String> {
        let altered = self.columns().filter(|(_, field, origin)| *origin != Some(field));
        let extra = (!self.fills().is_empty()).then(|| hidden::EXTRA.into());
        altered.map(|(_, field, _)| field.name().clone()).chain(extra)
    }

    /// The table whose rules give the new columns' defaults and generated values. Constraints apply
    /// on the way in, so it has none.
    pub fn for_earlier_rows(&self) -> Table {
        let column = |(column, _, origin): (&Column, _, Option<&Field>)| match origin {
            Some(_) => Column::plain(column.member.clone(), column.site.clone()),
            None => Column { not_null: false, ..column.clone() },
        };
        Table {
            columns: self.columns().map(column).collect(),
            checks: Vec::new(),
            ..self.table.clone()
        }
    }

    /// A keyed table stores no change that is only in undeclared fields, so its own may be outdated.
    fn fills(&self) -> Vec<Fill> {
        let (mut fills, extras) = (Vec::new(), self.stored.extras());
        for (at, (column, field, origin)) in self.columns().enumerate() {
            let mut member = column.member.clone();
            if self.table.is_keyed() || column.generated.is_some() || column.metadata.is_some() {
                continue;
            }
            if origin.is_none_or(|before| before.name() != field.name()) {
                // As a CSV header may spell it.
                let is_spelling =
                    |key: &&String| key.replace([' ', '-'], "_").eq_ignore_ascii_case(field.name());
                member.aliases.extend(
                    extras.0.keys().filter(is_spelling).filter(|_| !member.quoted).cloned(),
                );
                fills.push(Fill { column: at, member: member.clone(), is_partial: false });
            }
            if let Some(kind) =
                origin.and_then(|it| new_fields(&Member::of_field(it).kind, &member.kind))
            {
                fills.push(Fill {
                    column: at,
                    member: Member { kind, ..member },
                    is_partial: true,
                });
            }
        }
        fills
    }

    /// The files that must be written again.
    pub fn files(&self) -> Vec<&'a DataFile> {
        let touches_all = self.columns().any(|(column, field, origin)| {
            origin.map_or(is_computed(column), |before| before != field)
        });
        let fills = self.fills();
        let may_fill =
            |key: &String| key == Extras::OTHERS || fills.iter().any(|it| is_for(key, &it.member));
        let has_values = |file: &DataFile| {
            !fills.is_empty() && file.extras.as_ref().is_none_or(|it| it.0.keys().any(may_fill))
        };
        self.stored.files.iter().filter(|file| touches_all || has_values(file)).collect()
    }
}

fn is_computed(column: &Column) -> bool {
    column.default.is_some() || column.generated.is_some()
}

fn is_for(key: &str, member: &Member) -> bool {
    penstock_decode::column_for(key, std::slice::from_ref(member)).is_some()
}

/// The part of a STRUCT that `before` lacks.
fn new_fields(before: &ColumnType, now: &ColumnType) -> Option<ColumnType> {
    let (ColumnType::Struct(before), ColumnType::Struct(now)) = (before, now) else { return None };
    let new =
        now.iter().filter_map(|member| match before.iter().find(|it| it.name == member.name) {
            Some(known) => {
                Some(Member { kind: new_fields(&known.kind, &member.kind)?, ..member.clone() })
            }
            None => Some(member.clone()),
        });
    Some(new.collect::<Vec<_>>()).filter(|it| !it.is_empty()).map(ColumnType::Struct)
}
