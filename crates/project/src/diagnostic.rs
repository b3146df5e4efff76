use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use sqlparser::parser::ParserError;
use sqlparser::tokenizer::{Location, Span};

#[derive(Debug)]
pub struct SourceFile {
    pub name: String,
    pub text: String,
}

impl SourceFile {
    pub fn new(name: impl Into<String>, text: impl Into<String>) -> Arc<Self> {
        Arc::new(Self { name: name.into(), text: text.into() })
    }

    /// The byte offset of a line and character, both counted from 1.
    pub fn offset(&self, location: Location) -> usize {
        let lines_before = self.text.split_inclusive('\n').take(location.line as usize - 1);
        let line_start: usize = lines_before.map(str::len).sum();
        let mut characters = self.text[line_start..].char_indices();
        let column = characters.nth(location.column.saturating_sub(1) as usize);
        column.map_or(self.text.len(), |(offset, _)| line_start + offset)
    }
}

/// A place in a source file.
#[derive(Clone, Debug)]
pub struct Site {
    pub file: Arc<SourceFile>,
    pub span: Span,
}

impl Site {
    /// The whole of a text that is in no file.
    pub fn of_text(name: &str, text: impl Into<String>) -> Site {
        Site { file: SourceFile::new(name, text), span: Span::empty() }
    }

    /// Another place in the same file, or this one if the parser kept no position for it.
    pub fn narrow(&self, span: Span) -> Site {
        let span = if span.start.line == 0 { self.span } else { span };
        Site { file: self.file.clone(), span }
    }

    pub fn error(&self, message: impl fmt::Display) -> Diagnostic {
        self.adopt(Diagnostic::new(message))
    }

    /// Shows `diagnostic` here.
    pub fn adopt(&self, diagnostic: Diagnostic) -> Diagnostic {
        if self.span.start.line == 0 {
            return diagnostic;
        }
        diagnostic
            .at(&self.file, self.file.offset(self.span.start)..self.file.offset(self.span.end))
    }
}

/// A mistake in a project or a query, shown with its source line.
#[derive(Clone, Debug)]
pub struct Diagnostic {
    message: String,
    place: Option<(Arc<SourceFile>, Range<usize>)>,
    label: Option<String>,
    help: Option<String>,
}

impl Diagnostic {
    pub fn new(message: impl fmt::Display) -> Self {
        Self { message: message.to_string(), place: None, label: None, help: None }
    }

    pub fn at(self, file: &Arc<SourceFile>, bytes: Range<usize>) -> Self {
        Self { place: Some((file.clone(), bytes)), ..self }
    }

    pub fn message(&self) -> &str {
        &self.message
    }

    pub fn hint(&self) -> Option<&str> {
        self.label.as_deref().or(self.help.as_deref())
    }

    /// How many characters of its text come before it.
    pub fn position(&self) -> Option<usize> {
        self.place.as_ref().map(|(file, bytes)| file.text[..bytes.start].chars().count())
    }

    pub fn help(self, help: impl Into<String>) -> Self {
        Self { help: Some(help.into()), ..self }
    }

    /// Points to the known name nearest to `given`, or else lists the known names.
    pub fn suggest<S: AsRef<str>>(self, given: &str, known: impl IntoIterator<Item = S>) -> Self {
        const MOST_LISTED: usize = 30;
        let known: Vec<S> = known.into_iter().collect();
        let known: Vec<&str> = known.iter().map(S::as_ref).collect();
        match closest(given, known.iter().copied()) {
            Some(name) => Self { label: Some(format!("did you mean `{name}`?")), ..self },
            None if known.is_empty() || known.len() > MOST_LISTED => self,
            None => self.help(format!("expected one of: {}", known.join(", "))),
        }
    }

    pub fn syntax(file: &Arc<SourceFile>, error: ParserError) -> Self {
        let text = match error {
            ParserError::ParserError(text) | ParserError::TokenizerError(text) => text,
            ParserError::RecursionLimitExceeded => "the statement is nested too deeply".into(),
        };
        // The parser gives the position only as the end of its message.
        let located = text.rsplit_once(" at Line: ").and_then(|(message, position)| {
            let (line, column) = position.split_once(", Column: ")?;
            Some((message, Location::new(line.parse().ok()?, column.parse().ok()?)))
        });
        let (message, start) = match located {
            Some((message, location)) => (message, file.offset(location)),
            None => (text.as_str(), file.text.trim_end().len()),
        };
        let is_word = |letter: char| letter.is_alphanumeric() || letter == '_';
        let word = file.text[start..].split(|letter| !is_word(letter)).next().unwrap_or_default();
        let message = message.replace("Expected: ", "expected ").replace("found: ", "found ");
        Diagnostic::new(format!("syntax error: {message}")).at(file, start..start + word.len())
    }
}

/// The known name that `given` is most likely a misspelling of.
pub fn closest<'a>(given: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let given = given.to_lowercase();
    let distance = |name: &str| strsim::damerau_levenshtein(&given, &name.to_lowercase());
    let tolerance = (given.chars().count() / 3).max(1);
    known.into_iter().filter(|name| distance(name) <= tolerance).min_by_key(|name| distance(name))
}

impl fmt::Display for Diagnostic {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut group = Group::with_title(Level::ERROR.primary_title(&self.message));
        if let Some((file, bytes)) = &self.place {
            let marker = AnnotationKind::Primary.span(bytes.clone()).label(self.label.as_deref());
            group = group.element(Snippet::source(&file.text).path(&file.name).annotation(marker));
        }
        let loose_label = self.label.iter().filter(|_| self.place.is_none());
        let group = group.elements(loose_label.chain(&self.help).map(|h| Level::HELP.message(h)));
        let rendered = Renderer::plain().render(&[group]);
        // Whoever prints an error adds this word.
        out.write_str(rendered.strip_prefix("error: ").unwrap_or(&rendered))
    }
}

impl std::error::Error for Diagnostic {}
