/// Why text is not a number of the wanted kind.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Misfit {
    NotANumber,
    TooPrecise,
    TooLarge,
}

/// The plain integer that `bytes` starts with and its length, unless it may not fit 64 bits.
#[inline(always)]
pub(crate) fn integer_prefix(bytes: &[u8]) -> Option<(i64, usize)> {
    const SAFE_DIGITS: usize = 18;
    let start = usize::from(bytes.first() == Some(&b'-'));
    let (mut value, mut at) = (0i64, start);
    while let Some(digit) = bytes.get(at).map(|byte| byte.wrapping_sub(b'0')).filter(|it| *it < 10)
    {
        value = value.wrapping_mul(10).wrapping_add(digit.into());
        at += 1;
    }
    let fits = (1..=SAFE_DIGITS).contains(&(at - start));
    fits.then(|| (if start == 1 { -value } else { value }, at))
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
    let value: f64 = fast_float2::parse(text).map_err(|_| Misfit::NotANumber)?;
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
