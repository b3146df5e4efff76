//! Writes a table's files again under its new columns.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use arrow::array::*;
use arrow::buffer::{BooleanBuffer, NullBuffer};
use arrow::compute::kernels::zip::zip;
use arrow::compute::{is_null, take};
use penstock_decode::{Records, Target};
use penstock_project::{Format, InputOptions, hidden};
use penstock_store::threads::{lock, on_threads};
use penstock_store::{DataFile, TableWriter};

use super::{Fill, Migration, widen};
use crate::{Progress, RowRules};

/// The files that stand in for each old one, by its name.
pub type Rewritten = HashMap<String, Vec<DataFile>>;

impl Migration<'_> {
    /// Adds to `done` the files that it lacks. `rules` are those of [`Migration::for_earlier_rows`].
    pub fn rewrite(
        &self,
        done: &mut Rewritten,
        rules: &dyn RowRules,
        threads: usize,
        progress: &dyn Progress,
    ) -> Result<()> {
        let mut files = self.files();
        files.retain(|file| !done.contains_key(&file.name));
        progress.start(
            &format!("rewriting {}", self.table.name),
            files.iter().map(|it| it.bytes).sum(),
        );
        let (fills, threads) = (self.fills(), threads.min(files.len()).max(1));
        let (queue, done) = (Mutex::new(files), Mutex::new(done));
        on_threads(threads, || {
            loop {
                let Some(file) = lock(&queue).pop() else { return anyhow::Ok(()) };
                let writer = TableWriter::new(self.stored, self.declared).one_of(threads);
                for batch in self.stored.read(file)? {
                    writer.push(0, self.convert(&batch?, &fills, rules)?)?;
                }
                let written = writer.finish(1)?.files;
                lock(&done).insert(file.name.clone(), written);
                progress.advance(file.bytes);
            }
        })
    }

    fn convert(
        &self,
        old: &RecordBatch,
        fills: &[Fill],
        rules: &dyn RowRules,
    ) -> Result<RecordBatch> {
        let (schema, rows, count) = (&self.declared.schema, old.num_rows(), self.origins.len());
        let mut columns = Vec::new();
        for (at, field) in schema.fields().iter().enumerate() {
            let origin = self.origins.get(at).copied().unwrap_or(Some(field));
            columns.push(match origin.and_then(|it| old.column_by_name(it.name())) {
                Some(values) => widen(values, field.data_type(), self.stored.lake.zone)?,
                None => new_null_array(field.data_type(), rows),
            });
        }
        let all_absent =
            |origin: &Option<_>| origin.is_none().then(|| BooleanBuffer::new_set(rows));
        let mut absent: Vec<_> = self.origins.iter().map(all_absent).collect();
        for fill in fills {
            let extra = schema.index_of(hidden::EXTRA)?;
            let (values, is_given);
            (values, is_given, columns[extra]) =
                self.take_out(fill, &columns[fill.column], &columns[extra])?;
            columns[fill.column] = graft(&columns[fill.column], &values)?;
            absent[fill.column].iter_mut().for_each(|absent| *absent = !&is_given);
        }
        let is_read =
            |at: &usize| self.origins[*at].is_some() || self.table.columns[*at].generated.is_none();
        let read = (0..count).filter(is_read).map(|at| (columns[at].clone(), absent[at].clone()));
        let (given, absent): (Vec<_>, Vec<_>) = read.unzip();
        let (declared, failures) = rules.apply(&given, &absent, &mut Default::default())?;
        if let Some(why) = failures.values().next() {
            anyhow::bail!(
                "a new column of `{}` cannot be computed for an earlier row: {why}",
                self.table.name
            );
        }
        columns.splice(..count, declared);
        Ok(RecordBatch::try_new(schema.clone(), columns)?)
    }

    /// The values that `extra` has for a column, the rows that give one, and what is left of
    /// `extra`. A value that does not fit stays there.
    fn take_out(
        &self,
        fill: &Fill,
        column: &ArrayRef,
        extra: &ArrayRef,
    ) -> Result<(ArrayRef, BooleanBuffer, ArrayRef)> {
        let (texts, count) = (extra.as_string::<i32>(), extra.len());
        let is_open =
            |row: &usize| texts.is_valid(*row) && column.is_valid(*row) == fill.is_partial;
        let rows: Vec<usize> = (0..count).filter(is_open).collect();
        let records = Records::new(rows.iter().map(|row| texts.value(*row)).map(str::as_bytes));
        let target = Target {
            members: vec![fill.member.clone()],
            time: None,
            options: InputOptions { format: Some(Format::Json), ..self.table.input.clone() },
            zone: self.stored.lake.zone,
        };
        let decoded = records.decode(&target, None, 0)?;
        let (mut sources, mut is_given) = (vec![None; count], vec![false; count]);
        rows.iter().for_each(|row| is_given[*row] = true);
        for (at, place) in decoded.places().enumerate() {
            let row = rows[records.position(&place)];
            is_given[row] = decoded.absent[0].as_ref().is_none_or(|absent| !absent.value(at));
            sources[row] = is_given[row].then_some(at as u32);
        }
        let sources = UInt32Array::from(sources);
        let left = zip(&is_null(&sources)?, extra, &take(&decoded.extra, &sources, None)?)?;
        Ok((take(&decoded.columns[0], &sources, None)?, is_given.into(), left))
    }
}

/// `values`, with its gaps filled from `found`, which may have only some of a STRUCT's fields.
fn graft(values: &ArrayRef, found: &ArrayRef) -> Result<ArrayRef> {
    let Some((whole, part)) = values.as_struct_opt().zip(found.as_struct_opt()) else {
        return Ok(zip(&is_null(values)?, found, values)?);
    };
    let children = whole.fields().iter().zip(whole.columns()).map(|(field, child)| {
        part.column_by_name(field.name()).map_or(Ok(child.clone()), |found| graft(child, found))
    });
    let nulls =
        whole.nulls().zip(part.nulls()).map(|(a, b)| NullBuffer::new(a.inner() | b.inner()));
    Ok(Arc::new(StructArray::try_new(
        whole.fields().clone(),
        children.collect::<Result<_>>()?,
        nulls,
    )?))
}
