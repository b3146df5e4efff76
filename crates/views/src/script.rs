//! Pipes a slice's rows through a program, and holds what comes back to the view's columns.

mod pipe;
mod process;

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, BufWriter, Read, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use arrow::array::{Array, AsArray, RecordBatch};
use arrow::datatypes::{DataType, Field, Metadata, Schema, SchemaRef};
use arrow::ipc::reader::StreamReader;
use datafusion::common::DataFusionError;
use penstock_decode::{Chunker, Decoded, Decoder, Layout, Piece, Target};
use penstock_project::{ColumnType, Diagnostic, InputOptions, Member, Script, Site};
use penstock_query::{Session, conform};
use penstock_render::JSON_MARK;
use penstock_store::{instants, intervals_of};
use penstock_timeline::{Instant, Range, Zone};

use crate::Materialized;

const BATCH_ROWS: usize = 8192;

pub(crate) struct Step {
    script: Script,
    /// The columns of the SELECT, in the types that a view would store.
    pub takes: SchemaRef,
    pub gives: SchemaRef,
    target: Target,
}

/// Why a slice was not computed.
pub(crate) enum Failure {
    Query(DataFusionError),
    Script(ScriptFailure),
}

#[derive(Default)]
pub(crate) struct ScriptFailure {
    why: String,
    /// The end of it.
    stderr: Vec<u8>,
    /// The start of it.
    output: Vec<u8>,
}

type Counts = BTreeMap<Instant, u64>;

impl Step {
    pub fn new(
        script: &Script,
        selected: &SchemaRef,
        zone: Zone,
        site: &Site,
    ) -> Result<Self, Diagnostic> {
        let members = match &script.columns {
            Some((members, site)) => {
                match Member::repeated(members.iter().map(|it| it.name.as_str())) {
                    Some(at) => {
                        return Err(site.error(format!(
                            "the column `{}` is declared twice",
                            members[at].name
                        )));
                    }
                    None => members.clone(),
                }
            }
            None => selected.fields().iter().map(|field| Member::of_field(field)).collect(),
        };
        let gives =
            Arc::new(Schema::new(members.iter().map(|it| it.field(zone)).collect::<Vec<_>>()));
        let mut fields = selected.flattened_fields().into_iter().chain(gives.flattened_fields());
        if let Some(binary) = fields.find(|it| it.data_type().is_binary() && !script.speaks_arrow) {
            let error =
                site.error(format!("`{}` is BINARY, which JSON cannot carry", binary.name()));
            return Err(error.help("set format = 'arrow'"));
        }
        let is_json = |name: &String| {
            members.iter().any(|it| it.name == *name && it.kind == ColumnType::Json)
        };
        let takes = selected.fields().iter().map(|field| {
            let mark =
                is_json(field.name()) && field.data_type().is_string() && !script.speaks_arrow;
            Field::clone(field).with_metadata(Metadata::from_iter(mark.then_some(JSON_MARK)))
        });
        let takes = Arc::new(Schema::new(takes.collect::<Vec<_>>()));
        let target = Target { members, time: None, options: InputOptions::default(), zone };
        Ok(Step { script: script.clone(), takes, gives, target })
    }

    /// Hands `keep` the program's rows. The outer error is that of `keep`. With no rows to give
    /// it, the program is not started.
    pub fn pipe(
        &self,
        session: &Session,
        view: &Materialized,
        range: Range,
        rows: impl Iterator<Item = Result<RecordBatch, DataFusionError>> + Send,
        mut keep: impl FnMut(RecordBatch) -> Result<()>,
    ) -> Result<Result<(), Failure>> {
        let mut rows = rows.filter(|it| !it.as_ref().is_ok_and(|it| it.num_rows() == 0)).peekable();
        match rows.peek() {
            None => return Ok(Ok(())),
            Some(Err(_)) => {
                return Ok(rows.try_for_each(|it| it.map(drop)).map_err(Failure::Query));
            }
            Some(Ok(_)) => {}
        }
        let note = |batch: &RecordBatch, counts: &mut Counts| {
            if let Some((name, time)) = view.spec.time.as_ref().zip(view.time) {
                intervals_of(&instants(&batch[name], self.target.zone), time.interval, counts);
            }
        };
        let (mut given, mut returned, mut query_error, mut keep_error) =
            (Counts::new(), Counts::new(), None, None);
        let feed = |input: &mut dyn Write| {
            let rows =
                rows.map_while(|batch| batch.map_err(|error| query_error = Some(error)).ok());
            self.feed(&mut rows.inspect(|batch| note(batch, &mut given)).map(Ok), input)?;
            query_error.as_ref().map_or(Ok(()), |_| Err(anyhow!("the query failed")))
        };
        let read = |output: &mut dyn Read| {
            self.read(output, |batch| {
                note(&batch, &mut returned);
                keep(batch)
                    .map_err(|error| keep_error = Some(error))
                    .ok()
                    .context("the rows were not written")
            })
        };
        let is_stopped = || session.check_stop().is_err();
        let mut ended =
            process::run(&self.script, &environment(view, range), feed, read, &is_stopped);
        keep_error.map_or(Ok(()), Err)?;
        if let Some(error) = query_error.or(session.check_stop().err()) {
            return Ok(Err(Failure::Query(error)));
        }
        if let Some(stray) =
            returned.keys().find(|it| !given.contains_key(it)).filter(|_| ended.why.is_empty())
        {
            let interval =
                self.target.zone.format_range(view.intervals(Range::new(*stray, stray + 1)));
            ended.why = format!(
                "returned a row in an interval that it was given none of ({interval}); a row must keep its time"
            );
        }
        // An edit after the definition was read would put its rows under the wrong definition.
        if let Some(name) = self.script.edited_dependency() {
            ended.why =
                format!("depends on {name}, which has been edited; apply that with `penstock run`");
        }
        if ended.why.is_empty() {
            return Ok(Ok(()));
        }
        ended.why = format!("`{}` {}", self.script.command.join(" "), ended.why);
        Ok(Err(Failure::Script(ended)))
    }

    fn feed(&self, rows: penstock_render::Batches, input: &mut dyn Write) -> Result<()> {
        let mut input = BufWriter::with_capacity(64 << 10, input);
        match self.script.speaks_arrow {
            true => penstock_render::arrow_stream(&self.takes, rows, &mut input)?,
            false => penstock_render::exact_json_lines(rows, &mut input)?,
        }
        Ok(input.flush()?)
    }

    fn read(
        &self,
        output: &mut dyn Read,
        mut keep: impl FnMut(RecordBatch) -> Result<()>,
    ) -> Result<()> {
        if !self.script.speaks_arrow {
            let (layout, mut buffer) = (Arc::new(Layout::json_lines()), Vec::new());
            let (mut decoder, mut chunks) =
                (Decoder::new(&self.target, &layout, 0), Chunker::new(output, layout, 0, 0));
            while let Some(chunk) = chunks.next(&mut buffer)? {
                keep(self.validated(decoder.decode(&Piece::Text(chunk), &buffer)?, "line")?)?;
            }
            return Ok(());
        }
        let mut output = BufReader::new(output);
        let is_stream = output.fill_buf()?.first().is_some_and(|first| *first == 0xff);
        ensure!(is_stream, "it is not an Arrow stream");
        let (mut decoder, mut first_row) = (Decoder::new(&self.target, &Layout::Parquet, 0), 1);
        let stream = StreamReader::try_new(&mut output, None)?;
        let (sent, members) = (stream.schema(), &self.target.members);
        let is_sent = |at: &usize| {
            sent.fields().iter().any(|it| Member::find(members, it.name()) == Some(*at))
        };
        if let Some(missing) = (0..members.len()).find(|at| !is_sent(at)) {
            bail!("it lacks the column `{}`", members[missing].name);
        }
        let plain = sent.fields().iter().map(|field| match field.data_type().is_binary() {
            true => Field::new(field.name(), DataType::Binary, true),
            false => Field::clone(field),
        });
        let plain = Arc::new(Schema::new(plain.collect::<Vec<_>>()));
        for batch in stream {
            let batch = conform(&batch?, &plain)?;
            for start in (0..batch.num_rows()).step_by(BATCH_ROWS) {
                let batch = batch.slice(start, BATCH_ROWS.min(batch.num_rows() - start));
                let piece = Piece::Rows { batch, first_row: first_row + start as u64 };
                keep(self.validated(decoder.decode(&piece, &[])?, "row")?)?;
            }
            first_row += batch.num_rows() as u64;
        }
        ensure!(output.fill_buf()?.is_empty(), "more follows the end of the Arrow stream");
        Ok(())
    }

    fn validated(&self, mut decoded: Decoded, unit: &str) -> Result<RecordBatch> {
        let (columns, extra) = (decoded.columns.clone(), decoded.extra.clone());
        if let Some(row) = (0..extra.len()).find(|row| extra.is_valid(*row)) {
            let fields = extra.as_string::<i32>().value(row);
            decoded.reject(row, format!("`columns` does not declare {fields:.200}"));
        }
        match decoded.into_rejects().first() {
            Some(bad) => bail!("{unit} {}: {}", bad.line, bad.reason),
            None => Ok(RecordBatch::try_new(self.gives.clone(), columns)?),
        }
    }
}

fn environment(view: &Materialized, range: Range) -> [(&'static str, String); 3] {
    let time = |instant| penstock_timeline::to_rfc_3339(instant).unwrap_or_default();
    [
        ("PENSTOCK_VIEW", view.name.to_string()),
        ("PENSTOCK_FROM", time(range.start)),
        ("PENSTOCK_TO", time(range.end)),
    ]
}

impl ScriptFailure {
    /// Keeps what the program wrote in `folder`, and says what went wrong.
    pub fn report(self, folder: &Path, root: &Path) -> String {
        let ScriptFailure { mut why, stderr, output } = self;
        let last_words =
            String::from_utf8_lossy(stderr.trim_ascii()).lines().last().map(String::from);
        why.extend(last_words.map(|line| format!(": {line:.300}")));
        let kept = fs_err::create_dir_all(folder)
            .and_then(|()| fs_err::write(folder.join("stderr"), stderr))
            .and_then(|()| fs_err::write(folder.join("output"), output));
        match kept {
            Ok(()) => format!(
                "{why} (its stderr and output are in {})",
                folder.strip_prefix(root).unwrap_or(folder).display()
            ),
            Err(error) => format!("{why} (its stderr and output were not kept: {error})"),
        }
    }
}
