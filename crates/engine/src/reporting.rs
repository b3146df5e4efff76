//! Reports: measures by dimensions and time, as a query. Names are checked against the relation
//! and quoted, and values are parameters, so no text of a caller's becomes SQL.

mod filters;
mod measures;
mod periods;

use anyhow::{Context, Result, bail, ensure};
use arrow::datatypes::{DataType, Field, SchemaRef};
use penstock_postgres::identifier;
use penstock_project::{Diagnostic, Name};
use penstock_query::Parameters;
use penstock_timeline::{Range, Zone};
use serde::Deserialize;

pub(crate) use measures::check_measures;

use crate::{Answer, Caller, Engine, Fault};
use filters::Filter;
use periods::Periods;

const TIME: &str = "time";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Report {
    relation: String,
    #[serde(default)]
    dimensions: Vec<String>,
    #[serde(default)]
    measures: Vec<String>,
    #[serde(default)]
    filters: Vec<Filter>,
    time: Option<String>,
    from: Option<String>,
    to: Option<String>,
    grain: Option<String>,
    zone: Option<String>,
    #[serde(default)]
    sort: Vec<String>,
    top: Option<u32>,
    limit: Option<u32>,
    compare: Option<String>,
    #[serde(default)]
    live: bool,
    pub timeout_ms: Option<u64>,
    #[serde(default)]
    pub verbatim: bool,
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(items).join(", ")
}

/// The relation that a report is of.
struct Subject {
    name: Name,
    columns: SchemaRef,
    project_zone: Zone,
}

impl Subject {
    fn column(&self, name: &str) -> Result<&Field> {
        Ok(self.columns.field_with_name(name).map_err(|_| {
            Diagnostic::new(format!("`{}` has no column `{name}`", self.name))
                .suggest(name, self.columns.fields().iter().map(|it| it.name()))
        })?)
    }

    fn sql(&self) -> String {
        format!("{}.{}", identifier(&self.name.schema), identifier(&self.name.name))
    }
}

/// A report whose names are all known. Within its SQL the keys are `k0`, `k1` and so on, with the
/// time first, and the measures `m0` or, for the earlier period, `p0`.
struct Layout<'a> {
    report: &'a Report,
    subject: &'a Subject,
    periods: Periods,
    conditions: Vec<String>,
    measures: Vec<String>,
    /// The answer's columns, each with its name in the SQL.
    columns: Vec<(String, String)>,
}

impl Engine {
    pub fn report(&self, report: &Report, caller: &Caller) -> Result<Answer> {
        let mut name = Name::parse(&report.relation);
        if report.live && self.project.definitions.views.iter().any(|it| it.name == name) {
            name = name.live();
        }
        let (columns, time) = self.columns_of(&name, &report.relation, caller)?;
        let (subject, mut values) =
            (Subject { name, columns, project_zone: self.zone() }, Parameters::new());
        let sql = self.lay_out(report, &subject, time, &mut values).and_then(|it| it.sql());
        self.query_text(
            &sql.map_err(|it| Fault::BadReport.error(format!("{it:#}")))?,
            &values,
            caller,
        )
    }

    fn lay_out<'a>(
        &self,
        report: &'a Report,
        subject: &'a Subject,
        time: Option<String>,
        values: &mut Parameters,
    ) -> Result<Layout<'a>> {
        ensure!(
            report.dimensions.len() + report.measures.len() > 0,
            "name a measure or a dimension"
        );
        report.dimensions.iter().try_for_each(|it| subject.column(it).map(drop))?;
        let periods = Periods::of(report, subject, report.time.clone().or(time))?;
        let conditions = report.filters.iter().map(|it| it.sql(subject, periods.zone, values));
        let conditions = conditions.collect::<Result<_>>()?;
        let measures = report
            .measures
            .iter()
            .map(|it| measures::find(it, subject, &self.project.definitions.measures));
        let (names, measures): (Vec<String>, _) =
            measures.collect::<Result<Vec<_>>>()?.into_iter().unzip();

        let time = report.grain.as_ref().map(|_| (TIME.to_owned(), "k0".to_owned()));
        let keys = report.dimensions.iter().zip(1..).map(|(it, at)| (it.clone(), format!("k{at}")));
        let mut columns: Vec<_> = time.into_iter().chain(keys).collect();
        columns.extend(names.iter().zip(0..).map(|(it, at)| (it.clone(), format!("m{at}"))));
        let earlier = names.iter().zip(0..).filter(|_| periods.earlier.is_some());
        columns.extend(earlier.map(|(it, at)| (format!("{it}_previous"), format!("p{at}"))));
        for (at, (name, _)) in columns.iter().enumerate() {
            ensure!(
                columns[..at].iter().all(|it| it.0 != *name),
                "the answer would have two columns `{name}`"
            );
        }
        Ok(Layout { report, subject, periods, conditions, measures, columns })
    }
}

impl Layout<'_> {
    fn keys(&self, by_time: bool) -> impl Iterator<Item = String> + use<> {
        (usize::from(!by_time)..=self.report.dimensions.len()).map(|at| format!("k{at}"))
    }

    fn groups(&self, range: Range, by_time: bool) -> String {
        let time = self.periods.bucket_sql().filter(|_| by_time);
        let keys: Vec<_> = time
            .into_iter()
            .chain(self.report.dimensions.iter().map(|it| identifier(it)))
            .collect();
        let named = keys.iter().zip(self.keys(by_time)).map(|(it, name)| format!("{it} AS {name}"));
        let measures = self.measures.iter().zip(0..).map(|(it, at)| format!("{it} AS m{at}"));
        let conditions: Vec<_> =
            self.conditions.iter().cloned().chain(self.periods.conditions(range)).collect();
        let mut sql = format!("SELECT {} FROM {}", list(named.chain(measures)), self.subject.sql());
        if !conditions.is_empty() {
            sql += &format!(" WHERE {}", conditions.join(" AND "));
        }
        sql + &group_by(keys.len())
    }

    /// With the earlier period beside the later. A union keeps NULL keys, as no plain join does.
    fn compared(&self, by_time: bool) -> Result<String> {
        let later = self.groups(self.periods.range, by_time);
        let Some(range) = self.periods.earlier else { return Ok(later) };
        let select = |keys: Vec<String>, later: &str, earlier: &str| {
            let each = |form: &str, letter| {
                let named = (0..self.measures.len())
                    .map(|at| format!("{} AS {letter}{at}", form.replace('#', &at.to_string())));
                Vec::from_iter(named)
            };
            list([keys, each(later, 'm'), each(earlier, 'p')].concat())
        };
        let (keys, mut earlier) = (
            Vec::from_iter(self.keys(by_time)),
            format!("({}) AS earlier", self.groups(range, by_time)),
        );
        let (mut own, mut moved) = (keys.clone(), keys.clone());
        if by_time {
            earlier += &format!(
                " JOIN (VALUES {}) AS pairs ON to_unixtime(k0) = column1",
                self.periods.pairs()?
            );
            (own[0], moved[0]) =
                ("CAST(k0 AS TIMESTAMP) AS k0".into(), "CAST(column2 AS TIMESTAMP) AS k0".into());
        }
        Ok(format!(
            "SELECT {} FROM (SELECT {} FROM ({later}) AS later UNION ALL SELECT {} FROM {earlier}) AS periods{}",
            select(keys.clone(), "max(m#)", "max(p#)"),
            select(own, "m#", "NULL"),
            select(moved, "NULL", "m#"),
            group_by(keys.len())
        ))
    }

    /// The keys settle ties.
    fn order(&self, by_time: bool) -> Result<String> {
        let mut terms = Vec::new();
        for given in &self.report.sort {
            let (name, direction) =
                given.strip_prefix('-').map_or((given.as_str(), "ASC"), |it| (it, "DESC"));
            let Some((_, column)) = self.columns.iter().find(|it| it.0 == name) else {
                let unknown =
                    Diagnostic::new(format!("cannot sort by `{name}`, which is not in the answer"));
                bail!(unknown.suggest(name, self.columns.iter().map(|it| &it.0)));
            };
            terms.extend((by_time || column != "k0").then(|| (column.clone(), direction)));
        }
        if self.report.top.is_some()
            && !self.measures.is_empty()
            && terms.iter().all(|it| it.0 == "k0")
        {
            terms.extend(
                by_time.then(|| ("k0".into(), "ASC")).into_iter().chain([("m0".into(), "DESC")]),
            );
        }
        terms.extend(self.keys(by_time).map(|it| (it, "ASC")));
        let firsts = terms
            .iter()
            .enumerate()
            .filter(|(at, it)| terms[..*at].iter().all(|other| other.0 != it.0));
        let terms = list(
            firsts
                .map(|(_, (column, direction))| format!("answer.{column} {direction} NULLS LAST")),
        );
        Ok(if terms.is_empty() { terms } else { format!(" ORDER BY {terms}") })
    }

    fn sql(&self) -> Result<String> {
        let Report { top, limit, dimensions, grain, .. } = self.report;
        let (by_time, top) = (grain.is_some(), top.filter(|_| !dimensions.is_empty()));
        let columns = self.columns.iter().map(|(name, column)| match column.as_str() {
            "k0" => format!("{} AS {}", self.periods.in_zone("answer.k0"), identifier(name)),
            _ => format!("answer.{column} AS {}", identifier(name)),
        });
        let mut sql =
            format!("SELECT {} FROM ({}) AS answer", list(columns), self.compared(by_time)?);
        if let Some(top) = top.filter(|_| by_time) {
            let same =
                self.keys(false).map(|it| format!("(answer.{it} IS NOT DISTINCT FROM best.{it})"));
            let (all, order) = (self.compared(false)?, self.order(false)?);
            sql +=
                &format!(" JOIN (SELECT * FROM ({all}) AS answer{order} LIMIT {top}) AS best ON ");
            sql += &Vec::from_iter(same).join(" AND ");
        }
        let most = limit.iter().copied().chain(top.filter(|_| !by_time)).min();
        Ok(sql + &self.order(by_time)? + &most.map(|it| format!(" LIMIT {it}")).unwrap_or_default())
    }
}

fn group_by(keys: usize) -> String {
    if keys == 0 {
        String::new()
    } else {
        format!(" GROUP BY {}", list((1..=keys).map(|it| it.to_string())))
    }
}

fn is_date(column: &Field) -> Result<bool> {
    match column.data_type() {
        DataType::Timestamp(..) => Some(false),
        DataType::Date32 => Some(true),
        _ => None,
    }
    .with_context(|| format!("`{}` is not a TIMESTAMP or a DATE", column.name()))
}
