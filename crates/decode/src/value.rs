//! Text to typed values. Nothing here rounds or guesses: a value fits exactly or is refused.

pub(crate) mod number;
pub(crate) mod spell;
pub(crate) mod time;

pub(crate) fn boolean(text: &[u8]) -> Option<bool> {
    let is_any = |words: [&str; 5]| words.iter().any(|it| it.as_bytes().eq_ignore_ascii_case(text));
    if is_any(["true", "1", "t", "yes", "y"]) {
        Some(true)
    } else {
        is_any(["false", "0", "f", "no", "n"]).then_some(false)
    }
}

/// How exports write a missing value. In a text column these stay text.
pub(crate) fn is_null_word(text: &[u8]) -> bool {
    matches!(text, b"" | b"NULL" | b"null" | br"\N" | b"NA" | b"N/A" | b"n/a" | b"#N/A")
}
