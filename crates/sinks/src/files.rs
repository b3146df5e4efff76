//! A file for each interval, and a manifest that says which ones count.

use std::sync::Arc;

use anyhow::{Context, Error, Result, ensure};
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, ObjectStoreExt};
use penstock_project::{FileFormat, FileSink};
use penstock_render::Batches;
use penstock_store::{DurableFolder, read_json, type_name, write_json};
use penstock_timeline::{Instant, Range, RangeSet, to_rfc_3339};
use penstock_wire::expand_variables;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::{Bounds, Cursor, Destination, FORMAT, Source, intervals};

const MANIFEST: &str = "manifest.json";

pub(crate) struct Folder<'a> {
    store: Arc<dyn ObjectStore>,
    /// Of its own, so that a slow store takes no thread from the lake.
    runtime: Runtime,
    source: Source<'a>,
    sink: FileSink,
    /// How long a replaced file stays for loaders that are reading it.
    grace: i64,
    manifest: Manifest,
}

#[derive(Default, Serialize, Deserialize)]
struct Manifest {
    format: u32,
    relation: String,
    revision: i64,
    columns: Vec<Value>,
    intervals: Vec<Interval>,
    /// Each file with the time at which it was.
    replaced: Vec<(String, Instant)>,
    cursor: Option<Cursor>,
}

#[derive(Serialize, Deserialize)]
struct Interval {
    #[serde(flatten)]
    bounds: Bounds,
    revision: i64,
    rows: usize,
    file: Option<String>,
    range: Range,
}

fn store_at(sink: &FileSink, root: &std::path::Path) -> Result<Arc<dyn ObjectStore>> {
    let expand = |text: &str| expand_variables(text).map_err(Error::msg);
    let path = expand(&sink.path)?;
    if !path.contains("://") || path.starts_with("file://") {
        let folder = root.join(path.trim_start_matches("file://"));
        fs_err::create_dir_all(&folder)?;
        return Ok(Arc::new(DurableFolder::new(&folder)?));
    }
    let is_for_a_store =
        |name: &str| ["aws_", "azure_", "google_"].iter().any(|it| name.starts_with(it));
    let inherited = std::env::vars_os().filter_map(|(name, value)| {
        Some((name.to_str()?.to_lowercase(), value.into_string().ok()?))
    });
    let mut options: Vec<_> = inherited.filter(|it| is_for_a_store(&it.0)).collect();
    for (name, value) in &sink.options {
        options.push((name.clone(), expand(value)?));
    }
    let (store, prefix) = object_store::parse_url_opts(&url::Url::parse(&path)?, options)?;
    Ok(Arc::new(PrefixStore::new(store, prefix)))
}

impl<'a> Folder<'a> {
    pub fn open(
        sink: &FileSink,
        root: &std::path::Path,
        grace: i64,
        source: Source<'a>,
    ) -> Result<Self> {
        let (store, runtime) = (
            store_at(sink, root)?,
            tokio::runtime::Builder::new_current_thread().enable_all().build()?,
        );
        let stored = runtime.block_on(read_json::<Manifest>(&*store, &MANIFEST.into(), FORMAT))?;
        let relation = source.name.to_string();
        let manifest = stored.unwrap_or(Manifest {
            format: FORMAT,
            relation: relation.clone(),
            ..Manifest::default()
        });
        ensure!(
            manifest.relation == relation,
            "its {MANIFEST} is of `{}`; name another `path`",
            manifest.relation
        );
        Ok(Folder { store, runtime, source, sink: sink.clone(), grace, manifest })
    }

    fn ending(&self) -> &'static str {
        if self.sink.format == FileFormat::Csv { "csv" } else { "parquet" }
    }

    fn write(&self, range: Range, rows: Batches, revision: i64) -> Result<Interval> {
        let (schema, mut content, mut count) = (&self.source.snapshot.spec.schema, Vec::new(), 0);
        let rows = &mut rows.inspect(|it| count += it.as_ref().map_or(0, |it| it.num_rows()));
        match self.sink.format {
            FileFormat::Parquet => penstock_render::parquet(schema.clone(), rows, &mut content)?,
            FileFormat::Csv => {
                penstock_render::csv(schema, rows, self.sink.verbatim, &mut content)?;
            }
        }
        let start =
            to_rfc_3339(range.start).map_or("no-time".into(), |it| it.replace([':', '-'], ""));
        let file = format!("{start}-{revision}.{}", self.ending());
        let written =
            self.runtime.block_on(self.store.put(&Path::from(file.as_str()), content.into()));
        written.with_context(|| format!("cannot write {file}"))?;
        Ok(Interval { bounds: range.into(), revision, rows: count, file: Some(file), range })
    }
}

impl Destination for Folder<'_> {
    fn cursor(&self) -> Option<Cursor> {
        let cursor = self.manifest.cursor.clone()?;
        let is_odd =
            |it: &&Interval| it.file.as_ref().is_some_and(|file| !file.ends_with(self.ending()));
        let odd: RangeSet =
            self.manifest.intervals.iter().filter(is_odd).map(|it| it.range).collect();
        Some(Cursor { pending: cursor.pending.union(&odd), ..cursor })
    }

    fn replace(&mut self, range: Range, rows: Batches, after: &Cursor) -> Result<()> {
        let (revision, now, mut written) =
            (after.revision, self.source.snapshot.lake.clock.now(), Vec::new());
        intervals::each(self.source, rows, |range, rows| {
            self.write(range, rows, revision).map(|it| written.push(it))
        })?;

        let filled: RangeSet = written.iter().map(|it| it.range).collect();
        let Manifest { intervals, replaced, .. } = &mut self.manifest;
        for old in intervals.iter_mut().filter(|it| it.range.overlaps(range) && it.file.is_some()) {
            replaced.extend(old.file.take().map(|file| (file, now)));
            (old.revision, old.rows) = (revision, 0);
        }
        intervals.retain(|it| !filled.overlaps(it.range));
        intervals.extend(written);
        intervals.sort_by_key(|it| it.range);
        // One that cannot be deleted is tried again with the next delivery.
        replaced.retain(|(file, at)| {
            let delete = || self.runtime.block_on(self.store.delete(&Path::from(file.as_str())));
            now - at < self.grace
                || !matches!(delete(), Ok(()) | Err(object_store::Error::NotFound { .. }))
        });
        let fields = self.source.snapshot.spec.schema.fields().iter();
        self.manifest.columns = fields
            .map(|it| json!({"name": it.name(), "type": type_name(it.data_type())}))
            .collect();
        (self.manifest.revision, self.manifest.cursor) = (revision, Some(after.clone()));
        Ok(self.runtime.block_on(write_json(&*self.store, &MANIFEST.into(), &self.manifest))?)
    }
}
