//! The messages of `pgoutput`, as each table's lines.

use anyhow::{Context, Result};
use penstock_decode::Operation;
use penstock_store::ReplicaState;
use penstock_timeline::{Instant, SECOND};
use pg_walstream::{ColumnData, LogicalReplicationMessage as Message, TupleData};

use crate::Subscription;
use crate::lines::{self, Field};
use crate::setup::Copy;

/// The year 2000.
const POSTGRES_EPOCH: Instant = 946_684_800 * SECOND;

pub(super) struct Transactions {
    tables: Vec<TableLines>,
    /// Every transaction that commits before this has been added.
    pub next: u64,
    /// The position and time of the commit that is to come.
    open: Option<(u64, Instant)>,
    pub has_new_columns: bool,
    /// The relation that the last message described. A partition comes right after its root.
    described: Option<u32>,
    /// Tables, and the partitions that their changes came from.
    pub partitions: Vec<(usize, u32)>,
    /// A table that has had a change which it cannot read.
    pub unreadable: Option<usize>,
}

struct TableLines {
    oid: u32,
    state: ReplicaState,
    /// Each with its place in a message's rows.
    fields: Vec<(usize, Field)>,
    /// They are all there, and deletes have the key.
    is_readable: bool,
    lines: Vec<u8>,
}

fn text(value: &ColumnData) -> Option<&[u8]> {
    value.is_text().then(|| value.as_bytes())
}

impl Transactions {
    pub fn new(subscription: &Subscription, copies: &[Copy]) -> Self {
        let states =
            subscription.tables.iter().map(|it| it.state.clone().expect("it has been copied"));
        let table = |(state, copy): (_, &Copy)| TableLines {
            oid: copy.source.oid,
            state,
            fields: Vec::new(),
            is_readable: false,
            lines: Vec::new(),
        };
        let tables: Vec<TableLines> = states.zip(copies).map(table).collect();
        let next = tables.iter().map(|it| it.state.next).min().unwrap_or(0);
        Transactions {
            tables,
            next,
            open: None,
            has_new_columns: false,
            described: None,
            partitions: Vec::new(),
            unreadable: None,
        }
    }

    pub fn is_open(&self) -> bool {
        self.open.is_some()
    }

    pub fn bytes(&self) -> usize {
        self.tables.iter().map(|it| it.lines.len()).sum()
    }

    pub fn largest(&self) -> usize {
        (0..self.tables.len()).max_by_key(|at| self.tables[*at].lines.len()).unwrap_or(0)
    }

    /// The database has nothing more for us before `position`.
    pub fn skip_to(&mut self, position: u64) {
        self.next = if self.is_open() { self.next } else { self.next.max(position) };
    }

    pub fn take(&mut self) -> Vec<(Vec<u8>, ReplicaState)> {
        let take = |table: &mut TableLines| {
            table.state.next = table.state.next.max(self.next);
            (std::mem::take(&mut table.lines), table.state.clone())
        };
        self.tables.iter_mut().map(take).collect()
    }

    pub fn add(
        &mut self,
        message: Message,
        subscription: &Subscription,
        copies: &[Copy],
    ) -> Result<()> {
        let root = self.described.take();
        match message {
            Message::Begin { final_lsn, timestamp, .. } => {
                self.open = Some((final_lsn, timestamp + POSTGRES_EPOCH))
            }
            Message::Commit { end_lsn, .. } => {
                (self.open, self.next) = (None, self.next.max(end_lsn))
            }
            Message::Relation { relation_id, columns, .. } => {
                self.described = Some(relation_id);
                let is_new =
                    |it: &TableLines| self.open.is_some_and(|open| open.0 >= it.state.next);
                let roots = self.tables.iter().enumerate().filter(|(at, it)| {
                    Some(it.oid) == root && copies[*at].source.is_partitioned && is_new(it)
                });
                self.partitions.extend(roots.map(|(at, _)| (at, relation_id)));
                let tables = self.tables.iter_mut().zip(copies.iter().zip(&subscription.tables));
                for (table, (copy, wanted)) in tables.filter(|(it, _)| it.oid == relation_id) {
                    let field = |(column, at): &(crate::SourceColumn, usize)| {
                        let place = columns.iter().position(|it| *it.name == column.name)?;
                        Some((place, Field::new(column, &wanted.table, *at)))
                    };
                    (table.fields, self.has_new_columns) =
                        (copy.columns.iter().filter_map(field).collect(), true);
                    // Partitions have identities of their own, which this does not show.
                    let is_identified = |(place, field): &(usize, Field)| {
                        !field.is_key || columns[*place].is_key() || copy.source.is_partitioned
                    };
                    table.is_readable = table.fields.len() == copy.columns.len()
                        && table.fields.iter().all(is_identified);
                }
            }
            Message::Insert { relation_id, tuple } => {
                self.each(relation_id, |it, time| it.upsert(None, &tuple, time))?
            }
            Message::Update { relation_id, old_tuple, new_tuple, .. } => {
                self.each(relation_id, |it, time| it.upsert(old_tuple.as_ref(), &new_tuple, time))?
            }
            Message::Delete { relation_id, old_tuple, .. } => {
                self.each(relation_id, |it, time| it.delete(&old_tuple, time))?
            }
            Message::Truncate { relation_ids, .. } => {
                for relation in relation_ids {
                    self.each(relation, |it, time| {
                        lines::begin(&mut it.lines, Operation::Truncate, &[], time);
                        lines::end(&mut it.lines);
                    })?;
                }
            }
            _ => {}
        }
        Ok(())
    }

    /// For the copies of a relation that lack the open transaction.
    fn each(&mut self, relation: u32, write: impl Fn(&mut TableLines, Instant)) -> Result<()> {
        let (commit, time) = self.open.context("it has sent a change outside a transaction")?;
        for (at, table) in self.tables.iter_mut().enumerate() {
            if table.oid == relation && commit >= table.state.next {
                self.unreadable = self.unreadable.or((!table.is_readable).then_some(at));
                write(table, time);
            }
        }
        Ok(())
    }
}

impl TableLines {
    fn delete(&mut self, old: &TupleData, time: Instant) {
        lines::begin(&mut self.lines, Operation::Delete, &[], time);
        for (place, field) in self.fields.iter().filter(|it| it.1.is_key) {
            field.write(old.columns.get(*place).and_then(text), &mut self.lines);
        }
        lines::end(&mut self.lines);
    }

    /// `old` comes with a change of key, and otherwise only if the replica identity is the whole row.
    fn upsert(&mut self, old: Option<&TupleData>, new: &TupleData, time: Instant) {
        let before = |place: usize| old?.columns.get(place).filter(|it| it.is_text());
        let after = |place: usize| {
            new.columns.get(place).filter(|it| !it.is_unchanged()).or_else(|| before(place))
        };
        let has_moved = |(place, field): &(usize, Field)| {
            field.is_key && before(*place).and_then(text) != after(*place).and_then(text)
        };
        let moved_from = old.filter(|_| self.fields.iter().any(has_moved));
        moved_from.inspect(|old| self.delete(old, time));
        let unchanged: Vec<&str> =
            self.fields.iter().filter(|it| after(it.0).is_none()).map(|it| &*it.1.name).collect();
        let operation = if moved_from.is_some() && !unchanged.is_empty() {
            Operation::Move
        } else {
            Operation::Upsert
        };
        lines::begin(&mut self.lines, operation, &unchanged, time);
        for (value, field) in
            self.fields.iter().filter_map(|(place, field)| Some((after(*place)?, field)))
        {
            field.write(text(value), &mut self.lines);
        }
        lines::end(&mut self.lines);
    }
}
