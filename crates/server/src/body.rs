//! Reads a request's body within limits of size and time. Until it is whole, a slow sender holds
//! nothing but the bytes that it has sent.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use bytes::Bytes;
use futures::StreamExt;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout_at};

use crate::failure::{Code, Failure};

pub(crate) const MAX_BYTES_IN_TRANSIT: usize = 512 << 20;
/// A body's first bytes are not counted, so large slow ones cannot shut small ones out.
const UNCOUNTED_BYTES: usize = 64 << 10;
const MAX_SILENCE: Duration = Duration::from_secs(30);
const MAX_DURATION: Duration = Duration::from_secs(300);

/// The body, and its share of `in_transit`.
pub(crate) async fn read(
    body: Body,
    limit: usize,
    in_transit: &Arc<Semaphore>,
) -> Result<(Bytes, Option<OwnedSemaphorePermit>), Failure> {
    let too_large = || {
        Failure::new(Code::TooLarge, format!("the body is over the limit of {} MiB", limit >> 20))
    };
    let announced = body.size_hint().lower();
    if announced > limit as u64 {
        return Err(too_large());
    }
    let (mut pieces, deadline) = (body.into_data_stream(), Instant::now() + MAX_DURATION);
    let (mut content, mut share) = (Vec::new(), None::<OwnedSemaphorePermit>);
    loop {
        let next = timeout_at(deadline.min(Instant::now() + MAX_SILENCE), pieces.next()).await;
        let Some(piece) =
            next.map_err(|_| Failure::new(Code::SlowBody, "the body came too slowly"))?
        else {
            return Ok((content.into(), share));
        };
        let piece = piece
            .map_err(|error| Failure::new(Code::Invalid, format!("the body broke off: {error}")))?;
        if content.len() + piece.len() > limit {
            return Err(too_large());
        }
        if content.len() + piece.len() > UNCOUNTED_BYTES {
            let more = in_transit.clone().try_acquire_many_owned(piece.len() as u32);
            let more = more.map_err(|_| {
                Failure::new(Code::MemoryFull, "too many large bodies are coming in at once")
            })?;
            match &mut share {
                Some(share) => share.merge(more),
                None => share = Some(more),
            }
        }
        content.reserve((announced as usize).min(4 << 20).saturating_sub(content.len()));
        content.extend_from_slice(&piece);
    }
}
