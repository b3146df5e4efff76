//! Parquet's integer encodings: the run-length and bit-packing hybrid, and DELTA_BINARY_PACKED.

const BLOCK: usize = 128;
const MINIBLOCK: usize = 32;

fn varint(mut value: u64, out: &mut Vec<u8>) {
    while value >= 0x80 {
        out.push(value as u8 | 0x80);
        value >>= 7;
    }
    out.push(value as u8);
}

fn zigzag(value: i64, out: &mut Vec<u8>) {
    varint((value << 1 ^ value >> 63) as u64, out);
}

pub(super) fn repeated_run(count: usize, value: u32, width: u32, out: &mut Vec<u8>) {
    varint((count as u64) << 1, out);
    out.extend_from_slice(&value.to_le_bytes()[..width.div_ceil(8) as usize]);
}

pub(super) fn packed_run_header(count: usize, out: &mut Vec<u8>) {
    varint((count.div_ceil(8) as u64) << 1 | 1, out);
}

/// Packs the low `width` bits of each value, padded with zeros to `slots`, a multiple of 8.
fn pack(values: impl Iterator<Item = u64>, slots: usize, width: u32, out: &mut Vec<u8>) {
    let end = out.len() + slots / 8 * width as usize;
    let (mut word, mut filled) = (0u64, 0);
    for value in values {
        word |= value << filled;
        filled += width;
        if filled >= 64 {
            out.extend_from_slice(&word.to_le_bytes());
            filled -= 64;
            word = value.checked_shr(width - filled).unwrap_or(0);
        }
    }
    out.extend_from_slice(&word.to_le_bytes());
    out.resize(end, 0);
}

pub(super) fn dictionary_indices(indices: &[u32], entries: usize, out: &mut Vec<u8>) {
    let width = (usize::BITS - entries.saturating_sub(1).leading_zeros()).max(1);
    out.push(width as u8);
    match indices {
        [] => {}
        [first, ..] if indices.iter().all(|index| index == first) => {
            repeated_run(indices.len(), *first, width, out)
        }
        _ => {
            packed_run_header(indices.len(), out);
            pack(
                indices.iter().map(|&index| index.into()),
                indices.len().next_multiple_of(8),
                width,
                out,
            );
        }
    }
}

/// Encodes integers of `bits` bits, whose differences wrap at that size.
pub(super) fn deltas(values: &[i64], bits: u32, out: &mut Vec<u8>) {
    for header in [BLOCK, BLOCK / MINIBLOCK, values.len()] {
        varint(header as u64, out);
    }
    zigzag(values.first().copied().unwrap_or(0), out);
    let unused = 64 - bits;
    let mut block = [0i64; BLOCK];
    for start in (1..values.len()).step_by(BLOCK) {
        let block = &mut block[..BLOCK.min(values.len() - start)];
        for (delta, (value, previous)) in
            block.iter_mut().zip(values[start..].iter().zip(&values[start - 1..]))
        {
            *delta = value.wrapping_sub(*previous) << unused >> unused;
        }
        let least = block.iter().copied().min().unwrap_or(0);
        zigzag(least, out);
        let widths = out.len();
        out.extend([0; BLOCK / MINIBLOCK]);
        for (nth, miniblock) in block.chunks(MINIBLOCK).enumerate() {
            let excess = miniblock.iter().map(|delta| delta.wrapping_sub(least) as u64);
            let width =
                u64::BITS - excess.clone().fold(0, |any, value| any | value).leading_zeros();
            out[widths + nth] = width as u8;
            pack(excess, MINIBLOCK, width, out);
        }
    }
}
