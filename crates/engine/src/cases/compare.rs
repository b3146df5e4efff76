//! A view's rows against the expected ones, in any order, on the columns that those name.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail};
use arrow::array::{AsArray, RecordBatch};
use arrow::datatypes::{Field, Schema};
use penstock_decode::{Body, Content, Target};
use penstock_project::{CaseRows, InputOptions, Member};
use penstock_query::{conform, stored_type};
use penstock_timeline::Zone;
use serde_json::Value;

use crate::{Answer, Caveat};

/// Floats count as equal this close, relative to their size.
const TOLERANCE: f64 = 1e-6;

type Row = Vec<Option<String>>;

pub struct Difference {
    pub columns: Vec<String>,
    pub missing: Vec<Row>,
    pub unexpected: Vec<Row>,
    pub matching: usize,
    pub caveats: Vec<Caveat>,
    /// Fields of the input that went to `_extra`, in words.
    pub undeclared: Vec<String>,
}

pub(super) fn rows(
    mut answer: Answer,
    expected: &CaseRows,
    zone: Zone,
) -> Result<Option<Difference>> {
    let stored = |it: &Arc<Field>| {
        let kind = stored_type(it.data_type(), zone).unwrap_or(arrow::datatypes::DataType::Utf8);
        Field::new(it.name(), kind, true)
    };
    let schema =
        Arc::new(Schema::new(answer.schema.fields().iter().map(stored).collect::<Vec<_>>()));
    let actual =
        answer.by_ref().map(|batch| Ok(conform(&batch?, &schema)?)).collect::<Result<Vec<_>>>()?;
    let (expected, named) = read(expected, &schema, zone).context("`expect`")?;
    let as_text = |batches: Vec<RecordBatch>| {
        let (mut rows, mut batches) =
            (Vec::new(), batches.iter().map(|it| Ok(it.project(&named)?)));
        penstock_render::each_row(&mut batches, |cells| {
            rows.push(cells.to_vec());
            Ok(())
        })?;
        rows.sort();
        anyhow::Ok(rows)
    };
    let (mut missing, mut unexpected) = (as_text(expected)?, as_text(actual)?);
    let is_close = |(at, (a, b)): (&usize, (&Option<String>, &Option<String>))| {
        let number = |it: &Option<String>| {
            it.as_ref()?.parse::<f64>().ok().filter(|_| schema.field(*at).data_type().is_floating())
        };
        let document = |it: &Option<String>| {
            serde_json::from_str::<Value>(it.as_ref()?)
                .ok()
                .filter(|it| it.is_object() || it.is_array())
        };
        a == b
            || document(a).is_some_and(|a| Some(a) == document(b))
            || number(a)
                .zip(number(b))
                .is_some_and(|(a, b)| (a - b).abs() <= TOLERANCE * a.abs().max(b.abs()))
    };
    let count = missing.len();
    missing.retain(|row| unexpected.binary_search(row).map(|at| unexpected.remove(at)).is_err());
    missing.retain(|row| {
        let found = unexpected
            .iter()
            .position(|other| named.iter().zip(row.iter().zip(other)).all(is_close));
        found.map(|at| unexpected.remove(at)).is_none()
    });
    Ok((!missing.is_empty() || !unexpected.is_empty()).then(|| Difference {
        columns: named.iter().map(|at| schema.field(*at).name().clone()).collect(),
        matching: count - missing.len(),
        missing,
        unexpected,
        caveats: answer.into_caveats(),
        undeclared: Vec::new(),
    }))
}

/// With the positions of the columns that they name.
fn read(
    rows: &CaseRows,
    schema: &Arc<Schema>,
    zone: Zone,
) -> Result<(Vec<RecordBatch>, Vec<usize>)> {
    let members: Vec<Member> = schema.fields().iter().map(|it| Member::of_field(it)).collect();
    let target = Target { members, time: None, options: InputOptions::default(), zone };
    let all = 0..target.members.len();
    let Some(body) = Body::open(Content::open(rows.text.clone().into())?, None, &target)? else {
        return Ok((Vec::new(), all.collect()));
    };
    let named =
        body.columns_in_header(&target).map_err(|name| anyhow!("the view has no column `{name}`"));
    let (mut batches, mut named) = (Vec::new(), named?);
    body.decode(&target, 0, |decoded, _| {
        let is_given = |at: &usize| {
            decoded.absent[*at].as_ref().map_or(0, |it| it.count_set_bits()) < decoded.rows()
        };
        named.extend(all.clone().filter(is_given));
        if let Some(unknown) = decoded.extra.as_string::<i32>().iter().flatten().next() {
            bail!("the view has no column for {unknown}");
        }
        batches.push(RecordBatch::try_new(schema.clone(), decoded.columns.clone())?);
        decoded
            .into_rejects()
            .first()
            .map_or(Ok(()), |bad| bail!("line {}: {}", bad.line, bad.reason))
    })?;
    let named = all.filter(|at| named.is_empty() || named.contains(at)).collect();
    Ok((batches, named))
}
