//! PostgreSQL's text, read back.

pub fn parse_bool(text: &str) -> Option<bool> {
    match text.trim().to_lowercase().as_str() {
        "t" | "true" | "y" | "yes" | "on" | "1" => Some(true),
        "f" | "false" | "n" | "no" | "off" | "0" => Some(false),
        _ => None,
    }
}

/// The elements of an array of one dimension, such as `{1,"a b",NULL}`.
pub fn parse_array(text: &str) -> Option<Vec<Option<String>>> {
    let inner = text.trim().strip_prefix('{')?.strip_suffix('}')?.trim();
    let (mut letters, mut elements) = (inner.chars().peekable(), Vec::new());
    while letters.peek().is_some() {
        while letters.next_if(|it| it.is_whitespace()).is_some() {}
        let (is_quoted, mut element) = (letters.next_if_eq(&'"').is_some(), String::new());
        while let Some(letter) = letters.next_if(|it| *it != if is_quoted { '"' } else { ',' }) {
            (is_quoted || letter != '{').then_some(())?;
            element.push(if letter == '\\' { letters.next()? } else { letter });
        }
        if is_quoted {
            letters.next()?;
            elements.push(Some(element));
        } else {
            elements.push(
                Some(element.trim_end().to_owned()).filter(|it| !it.eq_ignore_ascii_case("null")),
            );
        }
        letters.find(|it| !it.is_whitespace()).is_none_or(|it| it == ',').then_some(())?;
    }
    Some(elements)
}
