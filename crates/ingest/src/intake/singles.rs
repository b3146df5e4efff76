//! Requests of one JSON event are decoded together, on the way into the log. Making columns costs
//! far more than filling one row of them.

use std::collections::HashSet;
use std::sync::Arc;

use penstock_decode::Body;
use penstock_project::Format;
use penstock_store::threads::lock;
use penstock_wire::{Identity, Parcel, Request, content_hash};

use super::commit::{Reply, Submission};
use super::keys::Key;
use super::request::Batch;
use super::{Intaker, Lease, Shared, is_quick};

pub(super) struct Single {
    pub intaker: Arc<Intaker>,
    pub request: Request,
    pub lease: Lease,
    pub reply: Reply,
}

impl Intaker {
    pub(super) fn is_single(&self, request: &Request) -> bool {
        let line = request.body.trim_ascii_end();
        // A keyed table needs its requests in their order.
        !self.table.is_keyed()
            && is_quick(request)
            && matches!(
                self.table.input.format.or(request.format.map(Format::from)),
                None | Some(Format::Json)
            )
            && matches!(request.identity, Identity::None | Identity::Key(_))
            && line.starts_with(b"{")
            && !line.contains(&b'\n')
    }
}

impl Shared {
    /// Resends, and all of them if one is rejected, are decoded each on its own.
    pub(super) fn decode_singles(&self, singles: Vec<Single>) -> Vec<Submission> {
        let Some(intaker) = singles.first().map(|it| it.intaker.clone()) else { return Vec::new() };
        let contents = lock(&self.contents);
        let maker = intaker.maker(&contents.stored, contents.floor);
        let (mut seen, mut keys) = (HashSet::new(), Vec::new());
        let (new, mut apart): (Vec<_>, Vec<_>) = singles.into_iter().partition(|single| {
            let Identity::Key(key) = &single.request.identity else { return true };
            let key = Key::new(key, content_hash(&single.request.body), maker.now);
            let is_new = contents.keys.body_of(&key).is_none() && seen.insert(key.hash);
            keys.extend(is_new.then_some(key));
            is_new
        });
        drop(contents);

        let lines: Vec<&[u8]> = new.iter().map(|it| &*it.request.body).collect();
        let (body, mut batch) =
            (Body::of_json_lines(lines.join(&b'\n').into()), Batch::new(self.budget.lease()));
        let is_clean = intaker.fill(&mut batch, &body, None, None, &maker).is_ok()
            && batch.entry.rejects.is_empty();
        let mut submissions = Vec::new();
        if is_clean && !new.is_empty() {
            batch.entry.marks.keys = keys;
            submissions
                .push(Submission { batch, replies: new.into_iter().map(|it| it.reply).collect() });
        } else {
            drop(batch);
            apart.splice(..0, new);
        }
        for Single { request, lease, reply, .. } in apart {
            submissions.extend(Submission::of(
                intaker.decode(Parcel::Events(request), None, &maker, lease),
                reply,
            ));
        }
        submissions
    }
}
