//! `CREATE` statements to syntax. The statements are read here because the stock grammar takes a
//! column named `key` or `index` for an index; types, expressions and queries are the library's.

use std::sync::Arc;

use sqlparser::ast::{
    ColumnOption, DataType, Expr, Ident, ObjectName, Query, Spanned, TableConstraint, TimezoneInfo,
};
use sqlparser::keywords::Keyword;
use sqlparser::parser::{Parser, ParserError};
use sqlparser::tokenizer::{Span, Token};

use crate::options::{Options, Setting};
use crate::{Diagnostic, Site, SourceFile, SqlDialect, normalize};

pub(crate) struct Statement {
    pub name: ObjectName,
    pub site: Site,
    pub options: Options,
    pub body: Body,
}

pub(crate) enum Body {
    Table { columns: Vec<ColumnSyntax>, constraints: Vec<(TableConstraint, Site)> },
    View { materialized: bool, query: Box<Query> },
    Audit { view: ObjectName, query: Box<Query> },
    Measure { relation: ObjectName, value: Box<Expr> },
}

pub(crate) struct ColumnSyntax {
    pub name: Ident,
    pub data_type: DataType,
    pub type_site: Site,
    pub options: Vec<(ColumnOption, Site)>,
    /// Its `WITH (…)`.
    pub settings: Options,
}

pub(crate) fn statements(file: &Arc<SourceFile>) -> Result<Vec<Statement>, Diagnostic> {
    let read = || {
        let parser = Parser::new(&SqlDialect).try_with_sql(&file.text)?;
        Reader { parser, file }.statements()
    };
    read().map_err(|error| match error {
        Error::Syntax(error) => Diagnostic::syntax(file, error),
        Error::Meaning(diagnostic) => diagnostic,
    })
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Syntax(#[from] ParserError),
    #[error(transparent)]
    Meaning(#[from] Diagnostic),
}

struct Reader<'a> {
    parser: Parser<'a>,
    file: &'a Arc<SourceFile>,
}

impl Reader<'_> {
    fn statements(&mut self) -> Result<Vec<Statement>, Error> {
        let mut statements = Vec::new();
        loop {
            while self.parser.consume_token(&Token::SemiColon) {}
            if self.parser.peek_token() == Token::EOF {
                return Ok(statements);
            }
            statements.extend(self.statement()?);
            if self.parser.peek_token() != Token::EOF {
                self.parser.expect_token(&Token::SemiColon)?;
            }
        }
    }

    fn statement(&mut self) -> Result<Option<Statement>, Error> {
        use Keyword::{
            AS, CREATE, EXISTS, IF, MATERIALIZED, NOT, OR, REPLACE, SCHEMA, TABLE, VIEW,
        };
        let creates = self.parser.parse_keyword(CREATE);
        let _ = self.parser.parse_keywords(&[OR, REPLACE]);
        let materialized = self.parser.parse_keyword(MATERIALIZED);
        let kinds: &[Keyword] = if materialized { &[VIEW] } else { &[TABLE, VIEW, SCHEMA] };
        let here = self.site(self.parser.peek_token().span);
        let is_next = |word: &str| matches!(&self.parser.peek_token_ref().token, Token::Word(it) if it.value.eq_ignore_ascii_case(word));
        let (is_audit, is_measure) = (is_next("audit"), is_next("measure"));
        if creates && (is_audit || is_measure) && !materialized {
            return self.attachment(is_audit).map(Some);
        }
        let Some(kind) = self.parser.parse_one_of_keywords(kinds).filter(|_| creates) else {
            let expected = "expected CREATE TABLE, CREATE VIEW, CREATE MATERIALIZED VIEW, CREATE AUDIT or CREATE MEASURE";
            let help = "a project's SQL files hold definitions; run queries with `penstock sql`";
            return Err(here.error(expected).help(help).into());
        };
        let _ = self.parser.parse_keywords(&[IF, NOT, EXISTS]);
        let name = self.parser.parse_object_name(false)?;
        let site = self.site(name.span());
        let (options, body) = match kind {
            // A schema exists as soon as a name carries it.
            SCHEMA => return Ok(None),
            TABLE => {
                let body = self.table_body()?;
                (self.options()?, body)
            }
            _ => {
                let options = self.options()?;
                self.parser.expect_keyword_is(AS)?;
                (options, Body::View { materialized, query: self.parser.parse_query()? })
            }
        };
        Ok(Some(Statement { name, site, options, body }))
    }

    /// `AUDIT name ON view AS query`, or `MEASURE name ON relation AS expression`.
    fn attachment(&mut self, is_audit: bool) -> Result<Statement, Error> {
        self.parser.advance_token();
        let name = self.parser.parse_object_name(false)?;
        self.parser.expect_keyword_is(Keyword::ON)?;
        let (view, options) = (self.parser.parse_object_name(false)?, self.options()?);
        self.parser.expect_keyword_is(Keyword::AS)?;
        let body = match is_audit {
            true => Body::Audit { view, query: self.parser.parse_query()? },
            false => Body::Measure { relation: view, value: self.parser.parse_expr()?.into() },
        };
        Ok(Statement { site: self.site(name.span()), name, options, body })
    }

    fn table_body(&mut self) -> Result<Body, Error> {
        let (mut columns, mut constraints) = (Vec::new(), Vec::new());
        self.list(|reader| {
            let start = reader.parser.peek_token().span;
            if reader.at_constraint()
                && let Some(constraint) = reader.parser.parse_optional_table_constraint()?
            {
                constraints.push((constraint, reader.since(start)));
            } else {
                columns.push(reader.column()?);
            }
            Ok(())
        })?;
        Ok(Body::Table { columns, constraints })
    }

    fn at_constraint(&self) -> bool {
        use Keyword::{CHECK, CONSTRAINT, FOREIGN, KEY, PRIMARY, UNIQUE};
        match self.parser.peek_tokens() {
            [Token::Word(first), Token::LParen] => matches!(first.keyword, CHECK | UNIQUE),
            [Token::Word(first), Token::Word(second)] => {
                matches!(
                    (first.keyword, second.keyword),
                    (CONSTRAINT, _) | (PRIMARY | FOREIGN, KEY)
                )
            }
            _ => false,
        }
    }

    fn column(&mut self) -> Result<ColumnSyntax, Error> {
        let name = self.parser.parse_identifier()?;
        let start = self.parser.peek_token().span;
        let data_type = match self.parser.peek_tokens() {
            // The library would take this WITH for the start of WITH TIME ZONE.
            [Token::Word(kind), Token::Word(_), Token::LParen]
                if kind.keyword == Keyword::TIMESTAMP =>
            {
                self.parser.advance_token();
                DataType::Timestamp(None, TimezoneInfo::None)
            }
            _ => self.parser.parse_data_type()?,
        };
        let type_site = self.since(start);
        let (mut options, mut settings) = (Vec::new(), Options::default());
        loop {
            if self.parser.parse_keyword(Keyword::WITH) {
                self.list(|reader| Ok(settings.add(reader.setting()?)?))?;
            }
            let start = self.parser.peek_token().span;
            if self.parser.parse_keyword(Keyword::CONSTRAINT) {
                self.parser.parse_identifier()?;
            }
            // Read by hand so that a following NOT NULL is not taken as part of the value.
            let option = if self.parser.parse_keyword(Keyword::DEFAULT) {
                const ABOVE_IS_AND_COMPARISONS: u8 = 20;
                ColumnOption::Default(self.parser.parse_subexpr(ABOVE_IS_AND_COMPARISONS)?)
            } else if let Some(option) = self.parser.parse_optional_column_option()? {
                option
            } else {
                return Ok(ColumnSyntax { name, data_type, type_site, options, settings });
            };
            options.push((option, self.since(start)));
        }
    }

    /// `WITH (…)`, and `COMMENT '…'` as another spelling of the `comment` option.
    fn options(&mut self) -> Result<Options, Error> {
        let mut options = Options::default();
        loop {
            match self.parser.peek_token().token {
                Token::Word(word) if word.keyword == Keyword::COMMENT => {
                    options.add(self.setting()?)?;
                }
                Token::Word(word) if word.keyword == Keyword::WITH => {
                    self.parser.advance_token();
                    self.list(|reader| Ok(options.add(reader.setting()?)?))?;
                }
                _ => return Ok(options),
            }
        }
    }

    fn setting(&mut self) -> Result<Setting, Error> {
        let name = self.parser.parse_identifier()?;
        let _ = self.parser.consume_token(&Token::Eq);
        let token = self.parser.next_token();
        let value = match &token.token {
            Token::SingleQuotedString(text) | Token::Number(text, _) => text.clone(),
            Token::DollarQuotedString(text) => text.value.clone(),
            Token::Word(word) => word.value.clone(),
            _ => return self.parser.expected("a value in quotes", token).map_err(Error::from),
        };
        let (name_site, value_site) = (self.site(name.span), self.site(token.span));
        Ok(Setting { name: normalize(&name), name_site, value, value_site })
    }

    /// Items in parentheses, with an optional comma after the last.
    fn list(&mut self, mut item: impl FnMut(&mut Self) -> Result<(), Error>) -> Result<(), Error> {
        self.parser.expect_token(&Token::LParen)?;
        while !self.parser.consume_token(&Token::RParen) {
            item(self)?;
            let next = self.parser.peek_token();
            if next != Token::RParen && !self.parser.consume_token(&Token::Comma) {
                return self.parser.expected("`,` or `)`", next).map_err(Error::from);
            }
        }
        Ok(())
    }

    fn site(&self, span: Span) -> Site {
        Site { file: self.file.clone(), span }
    }

    fn since(&self, start: Span) -> Site {
        self.site(start.union(&self.parser.get_current_token().span))
    }
}
