//! A result on its way to the client.

use anyhow::{Result, ensure};
use arrow::array::RecordBatch;
use arrow::datatypes::Schema;
use bytes::BufMut;
use penstock_engine::Answer;
use penstock_render::postgres::{Encoder, Type};
use penstock_store::threads::lock;

use super::Running;
use super::dialect::shown_name;
use super::failure::{PROTOCOL_VIOLATION, TOO_LARGE, coded};
use super::messages::{Output, texts, try_put};
use crate::queries::Visit;

pub(super) type Columns = Vec<(String, Type)>;

pub(super) fn columns_of(schema: &Schema) -> Columns {
    schema
        .fields()
        .iter()
        .map(|it| (shown_name(it.name()).into(), Type::of(it.data_type())))
        .collect()
}

/// Which values are in binary. None given means text, and one holds for all.
#[derive(Clone, Default)]
pub(super) struct Formats(pub Vec<u16>);

impl Formats {
    pub fn each(&self, count: usize) -> Result<Vec<bool>> {
        ensure!(
            self.0.len() <= 1 || self.0.len() == count,
            coded(PROTOCOL_VIOLATION, "the count of formats is wrong")
        );
        Ok((0..count).map(|at| self.0.get(at).or(self.0.first()) == Some(&1)).collect())
    }
}

/// A RowDescription, or NoData.
pub(super) fn describe(
    out: &mut Output,
    columns: Option<&Columns>,
    formats: &Formats,
) -> Result<()> {
    let Some(columns) = columns else {
        out.put(b'n', &[]);
        return Ok(());
    };
    try_put(&mut out.unsent, b'T', |out| {
        out.put_i16(
            columns
                .len()
                .try_into()
                .map_err(|_| coded(TOO_LARGE, "the result has too many columns"))?,
        );
        for ((name, kind), is_binary) in columns.iter().zip(formats.each(columns.len())?) {
            out.extend(texts([name]));
            // No table and column are named as its origin.
            out.put_bytes(0, 6);
            out.put_u32(kind.oid());
            out.put_i16(kind.size());
            out.put_i32(kind.modifier);
            out.put_i16(is_binary.into());
        }
        Ok(())
    })
}

pub(super) struct Rows {
    pub columns: Columns,
    /// What is left of a batch.
    begun: Option<RecordBatch>,
    /// The visit keeps the query's engine running, even past a change of definitions.
    rest: Option<(Answer, Visit)>,
}

impl Rows {
    pub fn whole(batch: RecordBatch) -> Self {
        Rows { columns: columns_of(&batch.schema()), begun: Some(batch), rest: None }
    }

    pub fn running(answer: Answer, visit: Visit) -> Self {
        Rows { columns: columns_of(&answer.schema), begun: None, rest: Some((answer, visit)) }
    }

    /// Passes up to `most` rows and counts them. Without `formats` they are skipped.
    pub fn send(
        &mut self,
        out: &mut Output,
        formats: Option<&Formats>,
        most: u64,
        running: &Running,
    ) -> Result<u64> {
        *lock(running) = self.rest.as_ref().map(|it| it.1.caller.stop.clone());
        let (formats, mut count) = (formats.map(|it| it.each(self.columns.len())).transpose()?, 0);
        while count < most
            && let Some(batch) = self.next_batch()?
        {
            let taken = (batch.num_rows() as u64).min(most - count) as usize;
            if let Some(formats) = &formats {
                self.encode(&batch.slice(0, taken), formats, out)?;
            }
            self.begun =
                Some(batch.slice(taken, batch.num_rows() - taken)).filter(|it| it.num_rows() > 0);
            count += taken as u64;
        }
        Ok(count)
    }

    fn next_batch(&mut self) -> Result<Option<RecordBatch>> {
        let next = self.begun.take().map(Ok).or_else(|| self.rest.as_mut()?.0.next()).transpose();
        if matches!(next, Ok(None)) {
            self.rest = None;
        }
        next
    }

    fn encode(&self, batch: &RecordBatch, formats: &[bool], out: &mut Output) -> Result<()> {
        let columns = batch.columns().iter().zip(&self.columns).zip(formats);
        let encoders =
            columns.map(|((values, (_, kind)), is_binary)| Encoder::new(values, *kind, *is_binary));
        let encoders = encoders.collect::<Result<Vec<_>>>()?;
        for row in 0..batch.num_rows() {
            try_put(&mut out.unsent, b'D', |out| {
                out.put_u16(encoders.len() as u16);
                encoders.iter().try_for_each(|it| it.field(row, out))
            })?;
            if out.is_full() {
                out.flush()?;
            }
        }
        Ok(())
    }
}
