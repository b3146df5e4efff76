//! Parcels in one body, compressed with zstd. Each is a format number in one byte, then its
//! description as JSON and its body, each after its length in four little-endian bytes. Bundles
//! can be joined as they are.

use std::io::Read;

use bytes::Bytes;

use crate::parcel::is_name;
use crate::{Identity, Parcel};

pub const MEDIA_TYPE: &str = "application/vnd.penstock.bundle";
pub const MAX_PARCELS: usize = 65_536;
const MAX_CONTENT_BYTES: usize = 256 << 20;
const FORMAT: u8 = 1;
/// Higher levels save few bytes of a log, for much more of its host's time.
const LEVEL: i32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the bundle cannot be read: {0}")]
    Unreadable(String),
    #[error("the bundle has over {MAX_PARCELS} parcels or {} MiB", MAX_CONTENT_BYTES >> 20)]
    TooLarge,
}

pub fn pack<'a>(parcels: impl IntoIterator<Item = &'a Parcel> + Clone) -> Vec<u8> {
    let bodies = parcels.clone().into_iter().map(|it| it.body().len() + 512);
    let mut content = Vec::with_capacity(bodies.sum());
    for parcel in parcels {
        content.push(FORMAT);
        for field in [&serde_json::to_vec(parcel).expect("plain data"), parcel.body()] {
            content.extend((field.len() as u32).to_le_bytes());
            content.extend_from_slice(field);
        }
    }
    zstd::bulk::compress(&content, LEVEL).expect("compressing in memory")
}

fn unreadable(why: &dyn ToString) -> Error {
    Error::Unreadable(why.to_string())
}

/// `None` unless it is one of at most `bytes`, which takes no time to speak of.
pub fn unpack_small(bundle: &[u8], bytes: usize) -> Option<Vec<Parcel>> {
    let content = (bundle.len() <= bytes).then(|| zstd::bulk::decompress(bundle, bytes))?;
    parse(content.ok()?).ok()
}

pub fn unpack(bundle: &[u8]) -> Result<Vec<Parcel>, Error> {
    let announced = zstd::zstd_safe::get_frame_content_size(bundle).ok().flatten();
    let mut content = Vec::with_capacity(announced.unwrap_or(0).min(16 << 20) as usize);
    zstd::Decoder::with_buffer(bundle)
        .and_then(|it| it.take(MAX_CONTENT_BYTES as u64 + 1).read_to_end(&mut content))
        .map_err(|why| unreadable(&why))?;
    parse(content)
}

fn parse(content: Vec<u8>) -> Result<Vec<Parcel>, Error> {
    let (is_too_large, mut rest) = (content.len() > MAX_CONTENT_BYTES, Bytes::from(content));
    let mut parcels = Vec::new();
    while !rest.is_empty() {
        if is_too_large || parcels.len() == MAX_PARCELS {
            return Err(Error::TooLarge);
        }
        if rest.split_to(1)[0] != FORMAT {
            return Err(unreadable(&"its format is from a newer release of Penstock"));
        }
        let mut field = || {
            let end = 4 + u32::from_le_bytes(*rest.first_chunk()?) as usize;
            (end <= rest.len()).then(|| rest.split_to(end).slice(4..))
        };
        let (description, body) =
            field().zip(field()).ok_or_else(|| unreadable(&"it is cut off"))?;
        let mut parcel = serde_json::from_slice(&description).map_err(|why| unreadable(&why))?;
        let is_valid = match &mut parcel {
            Parcel::Events(request) => {
                request.body = body;
                request.identity.is_within_limits()
                    && !matches!(request.identity, Identity::File { repeated, .. } if repeated > request.body.len())
            }
            Parcel::Messages(messages) => {
                messages.body = body;
                messages.is_valid()
            }
            Parcel::Heartbeat(heartbeat) => is_name(&heartbeat.sender),
        };
        if !is_valid {
            return Err(unreadable(&format!("parcel {} is malformed", parcels.len())));
        }
        parcels.push(parcel);
    }
    Ok(parcels)
}
