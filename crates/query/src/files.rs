//! `SELECT … FROM 'file'`: a table inferred from files, and decoded as it is read.

use std::collections::{BTreeMap, VecDeque};
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::{Arc, Mutex};

use arrow::array::RecordBatch;
use arrow::datatypes::{Schema, SchemaRef};
use datafusion::catalog::TableProvider;
use datafusion::catalog::streaming::StreamingTable;
use datafusion::common::{Result, exec_datafusion_err};
use datafusion::execution::{SendableRecordBatchStream, TaskContext};
use datafusion::physical_plan::stream::RecordBatchReceiverStreamBuilder;
use datafusion::physical_plan::streaming::PartitionStream;
use datafusion::sql::sqlparser::ast::{ObjectNamePart, Statement, visit_relations_mut};
use penstock_decode::{Decoder, Layout, Piece, Source, Target, infer};
use penstock_ingest::{Folder, Input, RejectNote};
use penstock_project::{Diagnostic, Name, Site};
use penstock_store::threads::lock;
use tokio::runtime::Handle;

use crate::{Catalog, Session};

/// For each file, how many records a query of it left out, and the first of them.
#[derive(Clone, Debug, Default)]
pub struct FileRejects(Arc<Mutex<BTreeMap<String, (u64, RejectNote)>>>);

impl FileRejects {
    pub fn take(&self) -> Vec<(u64, RejectNote)> {
        std::mem::take(&mut *lock(&self.0)).into_values().collect()
    }

    fn add(&self, count: usize, note: RejectNote) {
        let mut files = lock(&self.0);
        let (total, first) = files.entry(note.source.clone()).or_insert((0, note.clone()));
        *total += count as u64;
        if note.line < first.line {
            *first = note;
        }
    }
}

#[derive(Clone, Debug)]
pub struct FileTable {
    files: Vec<Input>,
    target: Target,
    schema: SchemaRef,
    threads: usize,
    rejects: FileRejects,
}

impl FileTable {
    /// Adds to `catalog` a table for each path or pattern that `statement` names in single quotes.
    pub fn add_all(
        session: &Session,
        statement: &mut Statement,
        site: &Site,
        folder: &Folder,
        catalog: &mut Catalog,
        rejects: &FileRejects,
    ) -> Result<(), Diagnostic> {
        let outcome = visit_relations_mut(statement, |relation| {
            if let [ObjectNamePart::Identifier(name)] = &mut relation.0[..]
                && name.quote_style == Some('\'')
            {
                name.quote_style = Some('"');
                match FileTable::open(session, folder, &name.value, rejects) {
                    Ok(table) => catalog.add_file(Name::new(None, &name.value), table),
                    Err(error) => {
                        return ControlFlow::Break(
                            site.narrow(name.span).error(format!("{error:#}")),
                        );
                    }
                }
            }
            ControlFlow::Continue(())
        });
        outcome.break_value().map_or(Ok(()), Err)
    }

    fn open(
        session: &Session,
        folder: &Folder,
        pattern: &str,
        rejects: &FileRejects,
    ) -> anyhow::Result<Self> {
        let inputs = match folder.root.join(pattern) {
            path if path.is_file() => vec![folder.named(&path)?],
            _ => folder.matching(&[pattern.into()])?,
        };
        anyhow::ensure!(!inputs.is_empty(), "no file matches '{pattern}'");
        let paths: Vec<&Path> = inputs.iter().map(|input| input.path.as_path()).collect();
        let target = infer(&paths, session.lake.zone)?;
        let fields: Vec<_> =
            target.members.iter().map(|member| member.field(target.zone)).collect();
        Ok(FileTable {
            files: inputs,
            target,
            schema: Arc::new(Schema::new(fields)),
            threads: session.threads,
            rejects: rejects.clone(),
        })
    }

    pub(crate) fn into_provider(self) -> Arc<dyn TableProvider> {
        let table = StreamingTable::try_new(self.schema.clone(), vec![Arc::new(self)]);
        Arc::new(table.expect("the partition has the table's schema"))
    }

    /// Decodes a few pieces at a time, side by side, and sends them on in order. Says whether more
    /// are wanted.
    fn read(
        self: &Arc<Self>,
        file: usize,
        send: &impl Fn(RecordBatch) -> bool,
    ) -> anyhow::Result<bool> {
        let layout = Arc::new(Layout::of_file(&self.files[file].path, &self.target)?);
        let mut source = Source::open(&self.files[file].path, &layout)?;
        let (runtime, mut decoding) = (Handle::current(), VecDeque::new());
        loop {
            let mut buffer = Vec::new();
            let piece = source.next(&mut buffer)?;
            let in_flight = if piece.is_some() { self.threads } else { 0 };
            let (table, layout) = (self.clone(), layout.clone());
            decoding.extend(piece.map(|piece| {
                runtime.spawn_blocking(move || table.decode(file, &layout, &piece, &buffer))
            }));
            while decoding.len() > in_flight
                && let Some(oldest) = decoding.pop_front()
            {
                if !send(runtime.block_on(oldest)??) {
                    return Ok(false);
                }
            }
            if in_flight == 0 {
                return Ok(true);
            }
        }
    }

    fn decode(
        &self,
        file: usize,
        layout: &Layout,
        piece: &Piece,
        buffer: &[u8],
    ) -> anyhow::Result<RecordBatch> {
        let file = &self.files[file];
        let decoded =
            Decoder::new(&self.target, layout, file.written_at()).decode(piece, buffer)?;
        let batch = RecordBatch::try_new(self.schema.clone(), decoded.columns.clone())?;
        let rejects = decoded.into_rejects();
        if let Some(first) = rejects.first() {
            let note = RejectNote {
                source: file.name.clone(),
                line: first.line,
                reason: first.reason.clone(),
            };
            self.rejects.add(rejects.len(), note);
        }
        Ok(batch)
    }
}

impl PartitionStream for FileTable {
    fn schema(&self) -> &SchemaRef {
        &self.schema
    }

    fn execute(&self, _: Arc<TaskContext>) -> SendableRecordBatchStream {
        let mut stream = RecordBatchReceiverStreamBuilder::new(self.schema.clone(), self.threads);
        let (table, sender) = (Arc::new(self.clone()), stream.tx());
        stream.spawn_blocking(move || {
            let send = |batch| sender.blocking_send(Ok(batch)).is_ok();
            for (file, input) in table.files.iter().enumerate() {
                let is_wanted = table
                    .read(file, &send)
                    .map_err(|error| exec_datafusion_err!("{}: {error}", input.name))?;
                if !is_wanted {
                    break;
                }
            }
            Ok(())
        });
        stream.build()
    }
}
