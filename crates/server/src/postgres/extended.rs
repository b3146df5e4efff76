//! Prepared statements and portals: the messages Parse, Bind, Describe, Execute and Close.

use std::cell::OnceCell;
use std::rc::Rc;

use anyhow::{Result, bail, ensure};
use bytes::BufMut;
use penstock_render::postgres::{Scalar, Type};

use super::binary;
use super::command::{self, Parsed};
use super::failure::{PROTOCOL_VIOLATION, TOO_LARGE, coded};
use super::messages::{Fields, try_put};
use super::rows::{Columns, Formats, Rows, describe};
use super::session::Session;

const MAX_PREPARED: usize = 10_000;
const MAX_PREPARED_BYTES: usize = 8 << 20;
const MAX_PORTALS: usize = 64;

pub(super) struct Prepared {
    pub parsed: Parsed,
    /// The oid of each parameter, or 0 where the client has left it open.
    declared: Vec<u32>,
    /// With what the statement says of the open ones.
    inferred: OnceCell<Vec<Option<Type>>>,
    /// What the client was told to expect, and so gets.
    pub promised: OnceCell<Columns>,
    bytes: usize,
}

pub(super) struct Portal {
    pub prepared: Rc<Prepared>,
    /// Each in text.
    pub values: Vec<(Option<Type>, Option<String>)>,
    pub formats: Formats,
    pub rows: Option<Rows>,
    /// It outlasts its transaction.
    pub is_held: bool,
}

/// Types that no column has are read as the nearest that one can have.
fn declared_type(oid: u32) -> Option<Type> {
    match oid {
        // "char", name, bpchar, varchar and uuid
        18 | 19 | 1042 | 1043 | 2950 => Some(Scalar::Text.into()),
        1003 | 1014 | 1015 => Some(Type { is_array: true, ..Scalar::Text.into() }),
        26 => Some(Scalar::Int4.into()),
        _ => Type::with_oid(oid),
    }
}

impl Prepared {
    pub fn new(parsed: Parsed, declared: Vec<u32>, bytes: usize) -> Self {
        Prepared { parsed, declared, inferred: OnceCell::new(), promised: OnceCell::new(), bytes }
    }
}

impl Portal {
    pub fn new(
        prepared: Rc<Prepared>,
        values: Vec<(Option<Type>, Option<String>)>,
        formats: Formats,
    ) -> Self {
        Portal { prepared, values, formats, rows: None, is_held: false }
    }
}

impl Session {
    pub fn prepared(&self, name: &str) -> Result<Rc<Prepared>> {
        let found = self.prepared.get(name).cloned();
        found.ok_or_else(|| coded("26000", format!("prepared statement \"{name}\" does not exist")))
    }

    pub fn take_portal(&mut self, name: &str) -> Result<Portal> {
        self.portals
            .remove(name)
            .ok_or_else(|| coded("34000", format!("cursor \"{name}\" does not exist")))
    }

    /// One that fails is closed.
    pub fn with_portal<T>(
        &mut self,
        name: &str,
        work: impl FnOnce(&mut Self, &mut Portal) -> Result<T>,
    ) -> Result<T> {
        let mut portal = self.take_portal(name)?;
        let outcome = work(self, &mut portal)?;
        self.portals.insert(name.into(), portal);
        Ok(outcome)
    }

    pub fn add_portal(&mut self, name: &str, portal: Portal) -> Result<()> {
        ensure!(
            name.is_empty() || !self.portals.contains_key(name),
            coded("42P03", format!("cursor \"{name}\" already exists"))
        );
        ensure!(
            name.is_empty() || self.portals.len() < MAX_PORTALS,
            coded(TOO_LARGE, format!("{MAX_PORTALS} cursors are open already"))
        );
        self.portals.insert(name.into(), portal);
        Ok(())
    }

    pub fn parse(&mut self, fields: &mut Fields) -> Result<()> {
        let (name, sql) = (fields.text()?, fields.text()?);
        let mut declared = fields.list(|it| it.int().map(i32::cast_unsigned))?;
        let Ok([parsed]) = <[_; 1]>::try_from(command::parse(sql)?) else {
            bail!(coded("42601", "cannot insert multiple commands into a prepared statement"));
        };
        self.check_transaction(&parsed.command)?;
        if !name.is_empty() {
            ensure!(
                !self.prepared.contains_key(name),
                coded("42P05", format!("prepared statement \"{name}\" already exists"))
            );
            let bytes: usize = self.prepared.values().map(|it| it.bytes).sum();
            ensure!(
                self.prepared.len() < MAX_PREPARED && bytes < MAX_PREPARED_BYTES,
                coded(TOO_LARGE, "too many statements are prepared")
            );
        }
        declared.resize(declared.len().max(parsed.command.parameter_count()), 0);
        let bytes = name.len() + sql.len() + declared.len();
        self.prepared.insert(name.into(), Prepared::new(parsed, declared, bytes).into());
        self.out.put(b'1', &[]);
        Ok(())
    }

    fn parameter_types<'a>(&self, prepared: &'a Prepared) -> &'a [Option<Type>] {
        prepared.inferred.get_or_init(|| {
            let declared = Vec::from_iter(prepared.declared.iter().copied().map(declared_type));
            match prepared.parsed.command.statement().filter(|_| declared.contains(&None)) {
                Some(statement) => self.infer(statement, declared),
                None => declared,
            }
        })
    }

    pub fn bind(&mut self, fields: &mut Fields) -> Result<()> {
        let (name, prepared) = (fields.text()?, self.prepared(fields.text()?)?);
        let (formats, given) = (Formats(fields.list(Fields::short)?), fields.list(Fields::value)?);
        let kinds = self.parameter_types(&prepared);
        let (has, needs) = (given.len(), kinds.len());
        ensure!(
            has == needs,
            coded(
                PROTOCOL_VIOLATION,
                format!("{has} parameters are given, but the statement takes {needs}")
            )
        );
        let value = |((bytes, is_binary), kind): ((Option<&[u8]>, bool), &Option<Type>)| {
            let sent_as = kind.filter(|_| is_binary).unwrap_or(Scalar::Text.into());
            let text = bytes.map(|it| binary::to_text(sent_as, it)).transpose();
            Ok((
                *kind,
                text.map_err(|it| coded("22P03", it.context("a parameter cannot be read")))?,
            ))
        };
        let values = given
            .into_iter()
            .zip(formats.each(has)?)
            .zip(kinds)
            .map(value)
            .collect::<Result<_>>()?;
        self.add_portal(name, Portal::new(prepared, values, Formats(fields.list(Fields::short)?)))?;
        self.out.put(b'2', &[]);
        Ok(())
    }

    pub fn describe(&mut self, fields: &mut Fields) -> Result<()> {
        let (kind, name) = (fields.array()?, fields.text()?);
        if kind == *b"P" {
            return self.with_portal(name, |session, portal| {
                let columns = session.open(portal)?;
                describe(&mut session.out, columns.as_ref(), &portal.formats)
            });
        }
        let prepared = self.prepared(name)?;
        let kinds = self.parameter_types(&prepared);
        let columns = match prepared.promised.get() {
            Some(columns) => Some(columns),
            None => self
                .foresee(&prepared.parsed.command, kinds)?
                .map(|it| prepared.promised.get_or_init(|| it)),
        };
        try_put(&mut self.out.unsent, b't', |out| {
            out.put_u16(kinds.len() as u16);
            for (declared, kind) in prepared.declared.iter().zip(kinds) {
                out.put_u32(if *declared == 0 {
                    kind.unwrap_or(Scalar::Text.into()).oid()
                } else {
                    *declared
                });
            }
            Ok(())
        })?;
        describe(&mut self.out, columns, &Formats::default())
    }

    pub fn execute(&mut self, fields: &mut Fields) -> Result<()> {
        let (name, most) = (fields.text()?, u64::try_from(fields.int()?).ok().filter(|it| *it > 0));
        self.with_portal(name, |session, portal| {
            session.open(portal)?;
            session.run(portal, most)
        })
    }

    pub fn close(&mut self, fields: &mut Fields) -> Result<()> {
        match (&fields.array()?, fields.text()?) {
            (b"P", name) => drop(self.portals.remove(name)),
            (_, name) => drop(self.prepared.remove(name)),
        }
        self.out.put(b'3', &[]);
        Ok(())
    }
}
