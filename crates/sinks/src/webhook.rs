//! Requests with JSON. The receiver keeps no cursor, so that is in the lake.

use std::time::Duration;

use anyhow::{Context, Error, Result, ensure};
use object_store::path::Path;
use penstock_project::WebhookSink;
use penstock_render::Batches;
use penstock_store::{read_json, write_json};
use penstock_timeline::Range;
use penstock_wire::{expand_variables, http_client};
use serde::{Deserialize, Serialize};
use serde_json::json;
use twox_hash::XxHash3_128;

use crate::{Bounds, Cursor, Destination, FORMAT, Source, intervals};

const ROWS_PER_REQUEST: usize = 10_000;
const MAX_BODY_BYTES: usize = 256 << 20;
const TIMEOUT: Duration = Duration::from_secs(300);

pub(crate) struct Hook<'a> {
    name: &'a str,
    source: Source<'a>,
    client: ureq::Agent,
    url: String,
    token: Option<String>,
    state: State,
}

#[derive(Serialize, Deserialize)]
struct State {
    format: u32,
    /// A hash, as the address may hold a secret.
    receiver: String,
    cursor: Cursor,
}

fn state_path(name: &str) -> Path {
    format!("_sinks/{name}.json").into()
}

impl<'a> Hook<'a> {
    pub fn open(
        name: &'a str,
        sink: &WebhookSink,
        root: &std::path::Path,
        source: Source<'a>,
    ) -> Result<Self> {
        let expand = |text: &String| expand_variables(text).map_err(Error::msg);
        let (url, token) = (expand(&sink.url)?, sink.token.as_ref().map(expand).transpose()?);
        ensure!(
            ["http://", "https://"].iter().any(|it| url.starts_with(it)),
            "`url` must start with http:// or https://"
        );
        let (lake, receiver) =
            (&source.snapshot.lake, format!("{:032x}", XxHash3_128::oneshot(url.as_bytes())));
        let cursor = match lake.runtime.block_on(read_json::<State>(
            &*lake.storage,
            &state_path(name),
            FORMAT,
        ))? {
            Some(state) if state.receiver == receiver => state.cursor,
            other => {
                Cursor { revision: other.map_or(0, |it| it.cursor.revision), ..Cursor::default() }
            }
        };
        let client = http_client(sink.tls_ca.as_ref().map(|it| root.join(it)).as_deref())?;
        Ok(Hook {
            name,
            source,
            client,
            url,
            token,
            state: State { format: FORMAT, receiver, cursor },
        })
    }

    fn save(&mut self, cursor: Cursor) -> Result<()> {
        let (lake, path) = (&self.source.snapshot.lake, state_path(self.name));
        self.state.cursor = cursor;
        Ok(lake.runtime.block_on(write_json(&*lake.storage, &path, &self.state))?)
    }

    /// `lines` has a JSON object on each line.
    fn post(&self, range: Range, revision: i64, mut lines: Vec<u8>) -> Result<()> {
        lines.pop();
        lines.iter_mut().filter(|it| **it == b'\n').for_each(|it| *it = b',');
        let Bounds { from, to, null_time } = range.into();
        let head = json!({
            "sink": self.name, "relation": self.source.name.to_string(),
            "from": from, "to": to, "null_time": null_time, "revision": revision,
        });
        let body =
            [head.to_string().trim_end_matches('}').as_bytes(), b",\"rows\":[", &lines, b"]}"]
                .concat();
        let mut request =
            self.client.post(&self.url).config().timeout_global(Some(TIMEOUT)).build();
        if let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let sent = request.content_type("application/json").send(&body[..]);
        let status = sent
            .map_err(|it| Error::msg(it.to_string().replace(&self.url, "`url`")))
            .context("no answer")?
            .status();
        ensure!(status.is_success(), "the receiver answered {status}");
        Ok(())
    }
}

impl Destination for Hook<'_> {
    fn cursor(&self) -> Option<Cursor> {
        Some(self.state.cursor.clone())
    }

    fn replace(&mut self, range: Range, rows: Batches, after: &Cursor) -> Result<()> {
        let (mut start, mut lines, mut count) = (range.start, Vec::new(), 0);
        intervals::each(self.source, rows, |interval, rows| {
            if count >= ROWS_PER_REQUEST {
                self.post(
                    Range::new(start, interval.start),
                    after.revision,
                    std::mem::take(&mut lines),
                )?;
                let pending = after.pending.union(&Range::new(interval.start, range.end).into());
                self.save(Cursor { pending, ..after.clone() })?;
                (start, count) = (interval.start, 0);
            }
            for batch in rows {
                count += batch.as_ref().map_or(0, |it| it.num_rows());
                penstock_render::exact_json_lines(&mut [batch].into_iter(), &mut lines)?;
                ensure!(
                    lines.len() <= MAX_BODY_BYTES,
                    "an interval is over 256 MiB as JSON; use a shorter one, or files"
                );
            }
            Ok(())
        })?;
        self.post(Range::new(start, range.end), after.revision, lines)?;
        self.save(after.clone())
    }
}
