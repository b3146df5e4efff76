use std::io::Write;

use anyhow::Result;
use arrow::datatypes::SchemaRef;

use crate::{Batches, each_row};

/// NULL is an empty cell and empty text is `""`, which is how Penstock reads them too.
/// Returns how many cells got a `'` to keep a spreadsheet from running them.
pub fn csv(
    schema: &SchemaRef,
    batches: Batches,
    verbatim: bool,
    out: &mut impl Write,
) -> Result<u64> {
    let mut guarded = 0;
    let mut write_row = |cells: &[Option<String>]| {
        for (position, cell) in cells.iter().enumerate() {
            out.write_all(if position == 0 { b"" } else { b"," })?;
            let Some(text) = cell else { continue };
            let guard = if !verbatim && is_formula(text) { "'" } else { "" };
            guarded += guard.len() as u64;
            match text.is_empty()
                || text.bytes().any(|byte| matches!(byte, b',' | b'"' | b'\n' | b'\r'))
            {
                true => write!(out, "\"{guard}{}\"", text.replace('"', "\"\""))?,
                false => {
                    [guard, text].iter().try_for_each(|part| out.write_all(part.as_bytes()))?
                }
            }
        }
        writeln!(out)
    };
    write_row(&schema.fields().iter().map(|field| Some(field.name().clone())).collect::<Vec<_>>())?;
    each_row(batches, write_row)?;
    Ok(guarded)
}

/// Text such as `-5`, `+44 20` or `@name` calls nothing, so it stays as it is.
fn is_formula(text: &str) -> bool {
    let text = text.trim_start();
    text.starts_with('=') || text.starts_with(['+', '-', '@']) && text.contains(['(', '|', '!'])
}
