//! The `WITH (name = value, …)` list of a definition.

use penstock_timeline::Period;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::Token;

use crate::{Diagnostic, Site, SourceFile, SqlDialect};

pub(crate) struct Setting {
    pub name: String,
    pub name_site: Site,
    pub value: String,
    pub value_site: Site,
}

impl Setting {
    pub fn invalid(&self, why: impl std::fmt::Display) -> Diagnostic {
        self.value_site.error(format!("invalid `{}`: {why}", self.name))
    }

    pub fn one_of<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T, Diagnostic> {
        let choice = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(&self.value));
        choice.map(|(_, value)| *value).ok_or_else(|| {
            self.value_site
                .error(format!("unknown {} `{}`", self.name, self.value))
                .suggest(&self.value, choices.iter().map(|(name, _)| name))
        })
    }

    /// Reads the whole value as a piece of SQL.
    pub fn sql<T>(
        &self,
        read: impl FnOnce(&mut Parser) -> Result<T, ParserError>,
    ) -> Result<T, Diagnostic> {
        let parsed = Parser::new(&SqlDialect).try_with_sql(&self.value).and_then(|mut parser| {
            let value = read(&mut parser)?;
            parser.expect_token(&Token::EOF).map(|_| value)
        });
        let text = || SourceFile::new(&self.name, &self.value);
        parsed.map_err(|error| self.value_site.adopt(Diagnostic::syntax(&text(), error)))
    }

    pub fn flag(&self) -> Result<bool, Diagnostic> {
        self.one_of(&[("true", true), ("false", false)])
    }

    pub fn period(&self) -> Result<Period, Diagnostic> {
        self.value.parse().map_err(|()| {
            self.invalid(format_args!("`{}` is not a length of time", self.value))
                .help("write an amount and a unit, such as '90 seconds', '1 hour' or '7 days'")
        })
    }
}

/// How long rows are kept after their time.
#[derive(Clone, Debug)]
pub struct Retention {
    pub period: Period,
    pub site: Site,
}

impl Retention {
    pub(crate) fn read(setting: &Setting) -> Result<Self, Diagnostic> {
        match setting.period()? {
            period if period.nominal() > 0 => Ok(Self { period, site: setting.value_site.clone() }),
            _ => Err(setting.invalid("it must be above zero; to keep rows for good, leave it out")),
        }
    }
}

/// Hands out settings by name, and at the end refuses any that nobody asked for.
#[derive(Default)]
pub(crate) struct Options {
    given: Vec<Setting>,
    known: Vec<&'static str>,
}

impl Options {
    pub fn add(&mut self, setting: Setting) -> Result<(), Diagnostic> {
        if self.given.iter().any(|earlier| earlier.name == setting.name) {
            return Err(setting.name_site.error(format!("`{}` is set twice", setting.name)));
        }
        self.given.push(setting);
        Ok(())
    }

    pub fn take(&mut self, name: &'static str) -> Option<Setting> {
        self.known.push(name);
        let at = self.given.iter().position(|setting| setting.name == name)?;
        Some(self.given.remove(at))
    }

    pub fn read<T>(
        &mut self,
        name: &'static str,
        parse: impl FnOnce(&Setting) -> Result<T, Diagnostic>,
    ) -> Result<Option<T>, Diagnostic> {
        self.take(name).as_ref().map(parse).transpose()
    }

    pub fn finish(self, owner: &str) -> Result<(), Diagnostic> {
        match self.given.first() {
            Some(Setting { name, name_site, .. }) => Err(name_site
                .error(format!("unknown option `{name}` for a {owner}"))
                .suggest(name, self.known)),
            None => Ok(()),
        }
    }
}
