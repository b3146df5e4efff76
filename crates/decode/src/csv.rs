mod dialect;
mod header;

pub(crate) use dialect::{Cell, Dialect};
pub use header::{CsvLayout, column_for};

use crate::Target;
use crate::decoded::Span;
use crate::fault::{Fault, Outcome};
use crate::rows::{Rows, Slot, Utf8Check};
use crate::value::is_null_word;
use penstock_project::ColumnType;

pub(crate) struct CsvReader {
    layout: CsvLayout,
    slots: Vec<Slot>,
    decimal_comma: bool,
    cells: Vec<Cell>,
}

impl CsvReader {
    pub fn new(layout: &CsvLayout, target: &Target) -> Self {
        let slot = |name: &String| Slot::new(name, column_for(name, &target.members));
        CsvReader {
            layout: layout.clone(),
            slots: layout.names.iter().map(slot).collect(),
            decimal_comma: target.options.decimal_comma,
            cells: Vec::new(),
        }
    }

    pub fn read(&mut self, chunk: &[u8], offset: u64, rows: &mut Rows) {
        let utf8 = Utf8Check::new(chunk);
        let mut at = self.layout.body_start(offset);
        while at < chunk.len() {
            let (span, outcome) = self.layout.dialect.record(chunk, &mut at, &mut self.cells);
            if outcome.is_err() || !self.cells.iter().all(|cell| cell.is_blank(chunk)) {
                let outcome = utf8.record(span).and(outcome);
                let outcome = outcome.and_then(|()| self.put_cells(chunk, span, rows));
                rows.end(span, outcome);
            }
        }
    }

    fn put_cells(&self, chunk: &[u8], span: Span, rows: &mut Rows) -> Outcome {
        if self.cells.len() != self.slots.len() {
            self.layout.check_width(chunk, &self.cells)?;
        }
        if chunk[span.bytes()] == self.layout.header_line {
            return Err(Fault::record("repeats the header"));
        }
        for (cell, slot) in self.cells.iter().zip(&self.slots) {
            let mut text = cell.text(chunk);
            match slot.column.map(|at| &mut rows.record.columns[at]) {
                _ if text.is_empty() && !cell.quoted => continue,
                Some(column) if !column.is_text() && is_null_word(text.trim_ascii()) => continue,
                Some(column) if self.decimal_comma && is_number(&column.kind) => {
                    if text.contains(&b'.') {
                        let fault =
                            Fault::value(&text, "has a point, but `decimal_mark` is a comma");
                        return rows.put_with(slot, |_, _| Err(fault));
                    }
                    text.to_mut().iter_mut().filter(|it| **it == b',').for_each(|it| *it = b'.');
                }
                _ => {}
            }
            rows.put(slot, &text)?;
        }
        Ok(())
    }
}

fn is_number(kind: &ColumnType) -> bool {
    use ColumnType::{BigInt, Decimal, Double, Int, Real, SmallInt, TinyInt};
    matches!(kind, Real | Double | Decimal { .. } | TinyInt | SmallInt | Int | BigInt)
}
