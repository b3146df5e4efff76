//! What a statement asks for. Those about the session take only a few words to tell apart.

use anyhow::{Result, bail};
use penstock_engine::{Statement, parameter_names};
use penstock_project::{Diagnostic, SourceFile, SqlDialect};
use sqlparser::tokenizer::{Token, TokenWithSpan, Tokenizer};

use super::failure::{UNSUPPORTED, coded};

pub(super) enum Command {
    Empty,
    Query(Box<Statement>),
    Catalog(penstock_pgcatalog::Query),
    Begin,
    Commit,
    Rollback,
    Savepoint(String),
    Release(String),
    RollbackTo(String),
    /// Without a value it is reset.
    Set {
        name: String,
        value: Option<String>,
        is_local: bool,
    },
    ResetAll,
    Show(String),
    DiscardAll,
    /// All, without a name.
    Deallocate(Option<String>),
    Declare {
        name: String,
        is_held: bool,
        is_binary: bool,
        query: Box<Command>,
    },
    Fetch {
        name: String,
        count: u64,
        is_move: bool,
    },
    Close(Option<String>),
    Nothing,
}

pub(super) struct Parsed {
    pub command: Command,
    /// What its completion is called, unless it counts rows.
    pub tag: &'static str,
    /// It asks for one snapshot throughout a transaction.
    pub wants_isolation: bool,
}

/// The statements in `sql`, of which there is at least one.
pub(super) fn parse(sql: &str) -> Result<Vec<Parsed>> {
    let file = SourceFile::new("query", sql);
    let tokens = Tokenizer::new(&SqlDialect, sql).tokenize_with_location();
    let mut tokens = tokens.map_err(|error| Diagnostic::syntax(&file, error.into()))?;
    tokens.retain(|it| !matches!(it.token, Token::Whitespace(_)));
    let statements =
        Vec::from_iter(tokens.split(|it| it.token == Token::SemiColon).filter(|it| !it.is_empty()));
    match statements.len() {
        0 => Ok(vec![Parsed { command: Command::Empty, tag: "", wants_isolation: false }]),
        1001.. => bail!(coded(super::failure::TOO_LARGE, "a message has over 1,000 statements")),
        count => statements
            .into_iter()
            .map(|it| Words { file: &file, rest: it, is_alone: count == 1 }.statement())
            .collect(),
    }
}

struct Words<'a> {
    file: &'a SourceFile,
    rest: &'a [TokenWithSpan],
    is_alone: bool,
}

fn is_word(token: &TokenWithSpan, word: &str) -> bool {
    matches!(&token.token, Token::Word(it) if it.quote_style.is_none() && it.value.eq_ignore_ascii_case(word))
}

impl Words<'_> {
    /// Takes the first of these phrases that comes next.
    fn take(&mut self, phrases: &[&str]) -> bool {
        let comes = |phrase: &&&str| {
            phrase
                .split(' ')
                .enumerate()
                .all(|(at, word)| self.rest.get(at).is_some_and(|it| is_word(it, word)))
        };
        let found = phrases.iter().find(comes);
        self.rest = &self.rest[found.map_or(0, |it| it.split(' ').count())..];
        found.is_some()
    }

    fn name(&mut self) -> Result<String> {
        let mut name = match self.rest.split_off_first().map(|it| &it.token) {
            Some(Token::Word(it)) if it.quote_style.is_some() => it.value.clone(),
            Some(Token::Word(it)) => it.value.to_lowercase(),
            _ => bail!(coded("42601", "syntax error: expected a name")),
        };
        while let [dot, part, rest @ ..] = self.rest
            && dot.token == Token::Period
        {
            (name, self.rest) = (format!("{name}.{part}"), rest);
        }
        Ok(name)
    }

    fn name_or_all(&mut self) -> Result<Option<String>> {
        (!self.take(&["ALL"])).then(|| self.name()).transpose()
    }

    fn setting(&mut self) -> Result<String> {
        let spelled = [
            ("TIME ZONE", "timezone"),
            ("TRANSACTION ISOLATION LEVEL", "transaction_isolation"),
            ("NAMES", "client_encoding"),
            ("SCHEMA", "search_path"),
        ];
        match spelled.iter().find(|it| self.take(&[it.0])) {
            Some((_, name)) => Ok(name.to_string()),
            None => self.name().map(|it| it.to_lowercase()),
        }
    }

    fn statement(mut self) -> Result<Parsed> {
        use Command::*;
        let all = self.rest;
        let (command, tag) = match () {
            () if self.take(&["BEGIN"]) => (Begin, "BEGIN"),
            () if self.take(&["START TRANSACTION"]) => (Begin, "START TRANSACTION"),
            () if self.take(&["COMMIT", "END"]) => (Commit, "COMMIT"),
            () if self.take(&["ROLLBACK", "ABORT"]) => {
                self.take(&["WORK", "TRANSACTION"]);
                (
                    if self.take(&["TO SAVEPOINT", "TO"]) {
                        RollbackTo(self.name()?)
                    } else {
                        Rollback
                    },
                    "ROLLBACK",
                )
            }
            () if self.take(&["SAVEPOINT"]) => (Savepoint(self.name()?), "SAVEPOINT"),
            () if self.take(&["RELEASE SAVEPOINT", "RELEASE"]) => {
                (Release(self.name()?), "RELEASE")
            }
            () if self.take(&["SET TRANSACTION", "SET SESSION CHARACTERISTICS"]) => {
                (Nothing, "SET")
            }
            () if self.take(&["SET"]) => (self.set()?, "SET"),
            () if self.take(&["RESET ALL"]) => (ResetAll, "RESET"),
            () if self.take(&["RESET"]) => {
                (Set { name: self.setting()?, value: None, is_local: false }, "RESET")
            }
            () if self.take(&["SHOW TABLES", "SHOW COLUMNS", "SHOW FULL", "SHOW FUNCTIONS"]) => {
                (self.query(all)?, "")
            }
            () if self.take(&["SHOW"]) => (Show(self.setting()?), "SHOW"),
            () if self.take(&["DISCARD ALL"]) => (DiscardAll, "DISCARD ALL"),
            () if self.take(&["UNLISTEN"]) => (Nothing, "UNLISTEN"),
            () if self.take(&["DEALLOCATE PREPARE", "DEALLOCATE"]) => match self.name_or_all()? {
                None => (Deallocate(None), "DEALLOCATE ALL"),
                name => (Deallocate(name), "DEALLOCATE"),
            },
            () if self.take(&["CLOSE"]) => match self.name_or_all()? {
                None => (Close(None), "CLOSE CURSOR ALL"),
                name => (Close(name), "CLOSE CURSOR"),
            },
            () if self.take(&["DECLARE"]) => (self.declare()?, "DECLARE CURSOR"),
            () if self.take(&["FETCH"]) => (self.fetch(false)?, "FETCH"),
            () if self.take(&["MOVE"]) => (self.fetch(true)?, "MOVE"),
            () => (self.query(all)?, ""),
        };
        let is_strict =
            |it: &TokenWithSpan| is_word(it, "REPEATABLE") || is_word(it, "SERIALIZABLE");
        Ok(Parsed {
            wants_isolation: matches!(command, Begin | Nothing) && all.iter().any(is_strict),
            command,
            tag,
        })
    }

    fn set(&mut self) -> Result<Command> {
        let is_local = !self.take(&["SESSION"]) && self.take(&["LOCAL"]);
        let name = self.setting()?;
        if ["role", "authorization", "session_authorization"].contains(&name.as_str()) {
            bail!(coded(UNSUPPORTED, "a connection has the role of its token"));
        }
        self.take(&["TO"]);
        let is_default = self.take(&["DEFAULT"]);
        let parts = self.rest.iter().map(|it| match &it.token {
            Token::Eq => String::new(),
            Token::Comma => ", ".into(),
            Token::SingleQuotedString(text) | Token::EscapedStringLiteral(text) => text.clone(),
            other => other.to_string(),
        });
        Ok(Command::Set { name, value: (!is_default).then(|| parts.collect()), is_local })
    }

    fn declare(&mut self) -> Result<Command> {
        let (name, is_binary) = (self.name()?, self.take(&["BINARY"]));
        while self.take(&[
            "INSENSITIVE",
            "ASENSITIVE",
            "NO SCROLL",
            "SCROLL",
            "CURSOR",
            "WITHOUT HOLD",
        ]) {}
        let is_held = self.take(&["WITH HOLD"]);
        if !self.take(&["FOR"]) || self.rest.is_empty() {
            bail!(coded("42601", "syntax error: expected FOR and a query"));
        }
        self.is_alone = false;
        Ok(Command::Declare { name, is_held, is_binary, query: self.query(self.rest)?.into() })
    }

    fn fetch(&mut self, is_move: bool) -> Result<Command> {
        self.take(&["FORWARD", "NEXT"]);
        let mut count = if self.take(&["ALL"]) { Some(u64::MAX) } else { Some(1) };
        if let [first, rest @ ..] = self.rest
            && let Token::Number(digits, _) = &first.token
        {
            (count, self.rest) = (digits.parse().ok(), rest);
        }
        self.take(&["FROM", "IN"]);
        match count.filter(|_| self.rest.len() == 1) {
            Some(count) => Ok(Command::Fetch { name: self.name()?, count, is_move }),
            None => bail!(coded(UNSUPPORTED, "a cursor only moves forward, by a count of rows")),
        }
    }

    /// One that is alone keeps the whole text, so that the places of errors are the client's.
    fn query(&self, tokens: &[TokenWithSpan]) -> Result<Command> {
        let (file, last) = (self.file, tokens.len() - 1);
        let sql = if self.is_alone {
            &file.text[..]
        } else {
            &file.text[file.offset(tokens[0].span.start)..file.offset(tokens[last].span.end)]
        };
        Ok(match penstock_pgcatalog::Query::recognise(sql) {
            Some(query) => Command::Catalog(query),
            None => Command::Query(Statement::one(sql)?.into()),
        })
    }
}

impl Command {
    /// The highest `$n`.
    pub fn parameter_count(&self) -> usize {
        let names = match self {
            Command::Query(statement) => parameter_names(&statement.syntax),
            Command::Catalog(query) => parameter_names(query.syntax()),
            Command::Declare { query, .. } => return query.parameter_count(),
            _ => return 0,
        };
        names.iter().filter_map(|it| it.parse::<u16>().ok()).max().unwrap_or(0).into()
    }

    /// The query that it runs on the project's relations.
    pub fn statement(&self) -> Option<&Statement> {
        match self {
            Command::Query(statement) => Some(statement),
            Command::Declare { query, .. } => query.statement(),
            _ => None,
        }
    }
}
