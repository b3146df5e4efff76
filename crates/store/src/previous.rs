//! The rows of a view's previous definition, kept so that a rollback computes nothing.

use std::collections::BTreeMap;

use penstock_timeline::{Instant, RangeSet};
use serde::{Deserialize, Serialize};

use crate::delta::Metadata;
use crate::{Commit, DataFile, Error, Position, Result, Snapshot, ViewState};

/// What the ledger says of them. The rest is in an attachment.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Previous {
    pub definition: String,
    pub published: RangeSet,
    /// Where they are known to be the rows that the view has now.
    pub shared: RangeSet,
    pub replaced_at: Instant,
    /// They are of the later definition, which a rollback has replaced.
    pub is_newer: bool,
    pub bytes: u64,
    pub attachment: String,
}

#[derive(Serialize, Deserialize)]
struct SetAside {
    metadata: Metadata,
    files: Vec<DataFile>,
    state: ViewState,
    consumed: BTreeMap<String, Position>,
}

impl Snapshot {
    /// Records this version as the previous one, for the commit that replaces its definition.
    pub fn set_aside(&self, shared: RangeSet, is_newer: bool) -> Result<Option<Previous>> {
        let Some(state) = &self.ledger.view else { return Ok(None) };
        let aside = SetAside {
            metadata: Metadata::new(&self.id, &self.spec)?,
            files: self.files.clone(),
            state: ViewState { withdrawn: None, failed_rebuild: None, ..state.clone() },
            consumed: self.ledger.consumed.clone(),
        };
        Ok(Some(Previous {
            definition: state.definition.clone(),
            published: state.published.clone(),
            shared,
            replaced_at: self.lake.clock.now(),
            is_newer,
            bytes: self.bytes(),
            attachment: self.attach_value("previous", &aside)?,
        }))
    }

    /// The commit that puts `previous` back, and sets this version aside in its place.
    pub fn restore(&self, previous: &Previous) -> Result<Commit> {
        let SetAside { metadata, files, state, consumed } =
            self.attached_value(&previous.attachment)?;
        let unreadable = || Error::unreadable(&previous.attachment, "its schema is not readable");
        let mut commit = Commit {
            spec: metadata.spec(self.lake.zone).ok_or_else(unreadable)?,
            add: files,
            remove: self.files.clone(),
            changed: previous.shared.complement(),
            ..self.begin("RESTORE")
        };
        commit.cancel_out();
        commit.ledger.floor.take_if(|_| commit.spec.time != self.spec.time);
        (commit.ledger.view, commit.ledger.consumed) = (Some(state), consumed);
        commit.ledger.previous = self.set_aside(RangeSet::default(), !previous.is_newer)?;
        Ok(commit)
    }

    pub(crate) async fn previous_files(&self) -> Result<Vec<DataFile>> {
        let Some(previous) = &self.ledger.previous else { return Ok(Vec::new()) };
        Ok(self.read_value::<SetAside>(&previous.attachment).await?.files)
    }
}
