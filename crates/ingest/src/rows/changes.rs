//! What makes a keyed table's decoded rows changes: their operation, time and position.

use std::sync::Arc;

use arrow::array::*;
use arrow::datatypes::{Field, Int64Type};
use penstock_decode::{Decoded, Operation};
use penstock_project::Table;
use penstock_store::instants;
use penstock_timeline::{NULL_TIME, Zone};

use super::repeat_text;
use crate::{Failures, Unchanged};

pub(super) struct Changes<'a> {
    table: &'a Table,
    rows: usize,
    /// As far as the target has them: the columns of `Target::change_members`.
    given: &'a [ArrayRef],
    /// Empty if all are upserts.
    operations: Vec<Option<Operation>>,
    pub unchanged: Unchanged,
}

impl<'a> Changes<'a> {
    pub fn of(table: &'a Table, decoded: &'a Decoded) -> Self {
        let given =
            &decoded.columns[table.columns.iter().filter(|it| it.generated.is_none()).count()..];
        let words = given.first().filter(|it| it.null_count() < it.len());
        let (mut operations, mut unchanged) = (Vec::new(), Unchanged::new());
        for (row, word) in words.into_iter().flat_map(|it| it.as_string::<i32>()).enumerate() {
            if !table.is_feed() {
                operations.push(Operation::of_input(word.unwrap_or_default()));
                continue;
            }
            let (operation, names) = Operation::of_stored(word.unwrap_or_default());
            operations.push(Some(operation));
            for name in Operation::unchanged(names) {
                let at = table.columns.iter().position(|it| it.member.name == name);
                unchanged.entry(row).or_default().extend(at);
            }
        }
        Changes { table, rows: decoded.rows(), given, operations, unchanged }
    }

    /// A delete needs its key, and keeps to no other rule.
    pub fn review(&self, declared: &[ArrayRef], failures: &mut Failures) {
        for (row, operation) in self.operations.iter().enumerate() {
            match operation {
                Some(Operation::Delete | Operation::Truncate) => drop(failures.remove(&row)),
                Some(_) => {}
                None => {
                    let word = self.given[0].as_string::<i32>().value(row);
                    failures
                        .insert(row, format!("`_op` is `{word:.60}`, not `upsert` or `delete`"));
                }
            }
            let lacks = |at: &&usize| match operation {
                Some(Operation::Delete) => declared[**at].is_null(row),
                _ => self.unchanged.get(&row).is_some_and(|it| it.contains(at)),
            };
            if let Some(&at) = self.table.key.iter().find(lacks) {
                let name = &self.table.columns[at].member.name;
                let help = if self.table.is_feed() {
                    "; in PostgreSQL, the table's REPLICA IDENTITY must hold it"
                } else {
                    ""
                };
                failures.insert(row, format!("the change lacks its key, `{name}`{help}"));
            }
        }
    }

    pub fn operations(&self) -> ArrayRef {
        if self.operations.is_empty() {
            return repeat_text(Operation::Upsert.word(), self.rows);
        }
        let mut words = StringBuilder::new();
        for (row, operation) in
            self.operations.iter().map(|it| it.unwrap_or(Operation::Upsert)).enumerate()
        {
            let name = |at: &usize| self.table.columns[*at].member.name.as_str();
            match self.unchanged.get(&row) {
                Some(columns) => {
                    words.append_value(operation.leaving_out(columns.iter().map(name)))
                }
                None => words.append_value(operation.word()),
            }
        }
        Arc::new(words.finish())
    }

    /// A version that is a time says when its row changed. A delete's says nothing of the delete.
    pub fn times(&self, declared: &[ArrayRef], field: &Field, zone: Zone) -> ArrayRef {
        let version =
            self.table.version.map(|at| &declared[at]).filter(|it| it.data_type().is_temporal());
        let times: TimestampMicrosecondArray = match (self.given.get(1), version) {
            (Some(micros), _) => micros.as_primitive::<Int64Type>().reinterpret_cast(),
            (None, Some(version)) => {
                let is_delete = |row| self.operations.get(row) == Some(&Some(Operation::Delete));
                let times = instants(version, zone);
                times
                    .iter()
                    .enumerate()
                    .map(|(row, it)| (*it != NULL_TIME && !is_delete(row)).then_some(*it))
                    .collect()
            }
            (None, None) => TimestampMicrosecondArray::new_null(self.rows),
        };
        Arc::new(times.with_data_type(field.data_type().clone()))
    }

    pub fn positions(&self) -> Option<ArrayRef> {
        self.given.get(2).cloned()
    }
}
