/// Why text is not a number of the wanted kind.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Misfit {
    NotANumber,
    TooPrecise,
    TooLarge,
}

const POWERS_OF_TEN: [u64; 9] =
    [1, 10, 100, 1000, 10_000, 100_000, 1_000_000, 10_000_000, 100_000_000];

/// Fewer than eight bytes as a little-endian word, from loads that overlap.
#[inline(always)]
fn short_word(bytes: &[u8]) -> u64 {
    let length = bytes.len();
    match bytes.first_chunk().zip(bytes.last_chunk()) {
        Some((first, last)) => {
            u64::from(u32::from_le_bytes(*first))
                | u64::from(u32::from_le_bytes(*last)) << (8 * (length - 4))
        }
        None if length == 0 => 0,
        None => [0, length / 2, length - 1]
            .iter()
            .fold(0, |word, &at| word | u64::from(bytes[at]) << (8 * at)),
    }
}

/// The value and the number of the up to eight digits that `bytes` starts with. All are read at
/// once, as a loop would mispredict its end whenever lengths vary.
#[inline(always)]
fn short_digits(bytes: &[u8]) -> (u64, usize) {
    const EACH: u64 = u64::MAX / 255;
    let word = match bytes.first_chunk() {
        Some(word) => u64::from_le_bytes(*word),
        None => short_word(bytes),
    };
    let digits = word ^ (EACH * u64::from(b'0'));
    let above_nine = (digits.wrapping_add(EACH * 0x76) | digits) & (EACH * 0x80);
    let length = above_nine.trailing_zeros() / 8;
    let aligned = digits.checked_shl(64 - 8 * length).unwrap_or(0);
    let pairs = (aligned.wrapping_mul(10 << 8 | 1) >> 8) & 0x00ff_00ff_00ff_00ff;
    let fours = (pairs.wrapping_mul(100 << 16 | 1) >> 16) & 0x0000_ffff_0000_ffff;
    (fours.wrapping_mul(10_000 << 32 | 1) >> 32, length as usize)
}

/// The plain integer that `bytes` starts with and its length, unless it may not fit 64 bits.
#[inline(always)]
pub(crate) fn integer_prefix(bytes: &[u8]) -> Option<(i64, usize)> {
    match bytes {
        [b'-', digits @ ..] => {
            std::hint::cold_path();
            unsigned_prefix(digits).map(|(value, length)| (-value, length + 1))
        }
        digits => unsigned_prefix(digits),
    }
}

#[inline(always)]
fn unsigned_prefix(bytes: &[u8]) -> Option<(i64, usize)> {
    const SAFE_DIGITS: usize = 18;
    let (mut value, mut more) = short_digits(bytes);
    let mut length = more;
    while more == 8 && length <= SAFE_DIGITS {
        let next;
        (next, more) = short_digits(&bytes[length..]);
        value = value.wrapping_mul(POWERS_OF_TEN[more]).wrapping_add(next);
        length += more;
    }
    (1..=SAFE_DIGITS).contains(&length).then_some((value as i64, length))
}

/// The number that `bytes` starts with, and its length.
#[inline(always)]
pub(crate) fn float_prefix(bytes: &[u8]) -> Option<(f64, usize)> {
    let (whole, point) = short_digits(bytes);
    if (1..8).contains(&point) && bytes.get(point) == Some(&b'.') {
        let (fraction, places) = short_digits(&bytes[point + 1..]);
        let length = point + 1 + places;
        if (1..8).contains(&places) && !matches!(bytes.get(length), Some(b'e' | b'E')) {
            // Both are exact as doubles, so their quotient is correctly rounded.
            let scale = POWERS_OF_TEN[places];
            return Some(((whole * scale + fraction) as i64 as f64 / scale as i64 as f64, length));
        }
    }
    fast_float2::parse_partial(bytes).ok()
}

#[inline]
pub(crate) fn integer(text: &[u8]) -> Result<i64, Misfit> {
    match integer_prefix(text) {
        Some((value, length)) if length == text.len() => Ok(value),
        _ => i64::try_from(exact(text, 0)?).map_err(|_| Misfit::TooLarge),
    }
}

/// The number in `text` times ten to the `scale`, if that is whole.
pub(crate) fn exact(text: &[u8], scale: u8) -> Result<i128, Misfit> {
    match truncated(text, scale)? {
        (value, false) => Ok(value),
        (_, true) => Err(Misfit::TooPrecise),
    }
}

/// The whole part of the number in `text` times ten to the `scale`, and whether digits were cut.
pub(crate) fn truncated(text: &[u8], scale: u8) -> Result<(i128, bool), Misfit> {
    let (negative, text) = sign(text);
    let (whole, rest) = digits(text);
    let (fraction, rest) = rest.strip_prefix(b".").map_or((&[][..], rest), digits);
    let exponent = match rest {
        _ if whole.is_empty() && fraction.is_empty() => return Err(Misfit::NotANumber),
        [] => 0,
        [b'e' | b'E', exponent @ ..] => {
            let exponent = str::from_utf8(exponent).ok().and_then(|it| it.parse::<i32>().ok());
            exponent.ok_or(Misfit::NotANumber)?
        }
        _ => return Err(Misfit::NotANumber),
    };
    let mut to_keep = whole.len() as i64 + i64::from(exponent) + i64::from(scale);
    let (mut value, mut cut) = (0i128, false);
    for digit in whole.iter().chain(fraction).map(|byte| byte - b'0') {
        if to_keep > 0 {
            let next = value.checked_mul(10).and_then(|tens| tens.checked_add(digit.into()));
            value = next.ok_or(Misfit::TooLarge)?;
        } else {
            cut |= digit != 0;
        }
        to_keep -= 1;
    }
    if to_keep > 0 && value != 0 {
        let power = u32::try_from(to_keep).ok().and_then(|zeros| 10i128.checked_pow(zeros));
        value = power.and_then(|power| value.checked_mul(power)).ok_or(Misfit::TooLarge)?;
    }
    Ok((if negative { -value } else { value }, cut))
}

#[inline]
pub(crate) fn float(text: &[u8]) -> Result<f64, Misfit> {
    let (value, _) =
        float_prefix(text).filter(|(_, length)| *length == text.len()).ok_or(Misfit::NotANumber)?;
    let overflowed = value.is_infinite() && text.iter().any(u8::is_ascii_digit);
    if overflowed { Err(Misfit::TooLarge) } else { Ok(value) }
}

fn sign(text: &[u8]) -> (bool, &[u8]) {
    match text {
        [b'-', rest @ ..] => (true, rest),
        [b'+', rest @ ..] => (false, rest),
        _ => (false, text),
    }
}

pub(crate) fn digits(text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at(text.iter().position(|byte| !byte.is_ascii_digit()).unwrap_or(text.len()))
}
