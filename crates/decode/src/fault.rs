use std::fmt;

/// Why one record is rejected. Boxed, so that results stay small on the fast path.
#[derive(Debug)]
pub(crate) struct Fault(Box<Inner>);

#[derive(Debug)]
struct Inner {
    reason: String,
    /// The column at fault, or `None` when the record itself is malformed.
    path: Option<String>,
}

pub(crate) type Outcome<T = ()> = Result<T, Fault>;

impl Fault {
    #[cold]
    pub fn record(reason: impl Into<String>) -> Self {
        Fault(Box::new(Inner { reason: reason.into(), path: None }))
    }

    /// A value that its column cannot hold. `problem` continues a sentence about the value.
    #[cold]
    pub fn value(text: &[u8], problem: impl fmt::Display) -> Self {
        let reason = format!("`{}` {problem}", excerpt(text));
        Fault(Box::new(Inner { reason, path: Some(String::new()) }))
    }

    #[cold]
    pub fn within(mut self, name: &str) -> Self {
        if let Some(path) = &mut self.0.path {
            *path = if path.is_empty() { name.into() } else { format!("{name}.{path}") };
        }
        self
    }

    /// For a record's fault that turns out to lie inside one value.
    pub fn in_value(self, text: &[u8]) -> Self {
        match self.0.path {
            Some(_) => self,
            None => Fault::value(text, format_args!("is {}", self.0.reason)),
        }
    }
}

pub(crate) fn excerpt(text: &[u8]) -> String {
    const LONGEST: usize = 60;
    let shown = String::from_utf8_lossy(&text[..text.len().min(LONGEST)]);
    if text.len() > LONGEST { format!("{shown}…") } else { shown.into_owned() }
}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0.path {
            Some(path) => write!(out, "column `{path}`: {}", self.0.reason),
            None => out.write_str(&self.0.reason),
        }
    }
}
