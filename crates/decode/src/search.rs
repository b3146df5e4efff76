//! Searches for the end of a short field. Unlike `memchr` these inline, and so pay no call.

use wide::u8x16;

/// The first position from `at` where `hits` marks a byte, or the length of `bytes`.
#[inline(always)]
fn first(bytes: &[u8], mut at: usize, hits: impl Fn(u8x16) -> u8x16) -> usize {
    while let Some(block) = bytes.get(at..).and_then(<[u8]>::first_chunk::<16>) {
        let mask = hits(u8x16::from_array(*block)).to_bitmask();
        if mask != 0 {
            return at + mask.trailing_zeros() as usize;
        }
        at += 16;
    }
    let rest = bytes.get(at..).unwrap_or_default();
    let mut block = [0; 16];
    block[..rest.len()].copy_from_slice(rest);
    (at + hits(u8x16::from_array(block)).to_bitmask().trailing_zeros() as usize).min(bytes.len())
}

#[inline(always)]
pub(crate) fn any_of<const N: usize>(bytes: &[u8], at: usize, needles: [u8; N]) -> usize {
    first(bytes, at, |block| {
        needles.iter().fold(u8x16::splat(0), |hits, &it| hits | block.simd_eq(u8x16::splat(it)))
    })
}

/// Marks quotes, backslashes and control characters.
#[inline(always)]
fn ends_json_string(block: u8x16) -> u8x16 {
    let control = block.min(u8x16::splat(0x1f)).simd_eq(block);
    block.simd_eq(u8x16::splat(b'"')) | block.simd_eq(u8x16::splat(b'\\')) | control
}

#[inline(always)]
pub(crate) fn json_string_end(bytes: &[u8], at: usize) -> usize {
    first(bytes, at, ends_json_string)
}

/// [`json_string_end`], copying what it passes to `out`. Whole blocks are copied and the excess
/// dropped, as a copy of fixed size needs no call and no branch.
#[inline(always)]
pub(crate) fn copy_json_string(bytes: &[u8], mut at: usize, out: &mut Vec<u8>) -> usize {
    while let Some(block) = bytes.get(at..).and_then(<[u8]>::first_chunk::<32>) {
        let (halves, _) = block.as_chunks::<16>();
        let [low, high] =
            [0, 1].map(|half| ends_json_string(u8x16::from_array(halves[half])).to_bitmask());
        let length = (low | high << 16).trailing_zeros() as usize;
        out.extend_from_slice(block);
        if length < 32 {
            out.truncate(out.len() - 32 + length);
            return at + length;
        }
        at += 32;
    }
    let end = json_string_end(bytes, at);
    out.extend_from_slice(&bytes[at..end]);
    end
}
