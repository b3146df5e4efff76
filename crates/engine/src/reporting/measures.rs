use anyhow::{Result, bail, ensure};
use penstock_project::{Diagnostic, Measure};
use penstock_query::{Catalog, Session};

use super::{Subject, identifier};
use crate::Statement;

const FUNCTIONS: [&str; 6] = ["sum", "avg", "min", "max", "count", "count_distinct"];

/// The name of its column, and its SQL.
pub(super) fn find(
    given: &str,
    subject: &Subject,
    defined: &[Measure],
) -> Result<(String, String)> {
    let relation = subject.name.without_live();
    let own = || defined.iter().filter(|it| it.relation == relation);
    if let Some(measure) = own().find(|it| it.name == given) {
        return Ok((given.into(), format!("({})", measure.value)));
    }
    if given == "count" {
        return Ok((given.into(), "count(*)".into()));
    }
    let Some((function, column)) = given.strip_suffix(')').and_then(|it| it.split_once('(')) else {
        let unknown = Diagnostic::new(format!("`{relation}` has no measure `{given}`"));
        bail!(unknown.suggest(given, own().map(|it| it.name.as_str()).chain(["count"])));
    };
    ensure!(
        FUNCTIONS.contains(&function),
        "a measure's function is one of {}",
        FUNCTIONS.join(", ")
    );
    let argument = identifier(subject.column(column)?.name());
    let sql = match function {
        "count_distinct" => format!("count(DISTINCT {argument})"),
        _ => format!("{function}({argument})"),
    };
    Ok((format!("{function}_{column}"), sql))
}

/// Each must be an aggregate over its relation.
pub(crate) fn check_measures(
    measures: &[Measure],
    session: &Session,
    catalog: &Catalog,
) -> Result<()> {
    for Measure { name, relation, value, site, .. } in measures {
        let (schema, table) = (identifier(&relation.schema), identifier(&relation.name));
        let Statement { syntax, site: within } =
            Statement::one(&format!("SELECT count(*) AS a, {value} AS b FROM {schema}.{table}"))?;
        session.plan(catalog, syntax, &within).map_err(|why| {
            let error = site.error(format!("in the measure `{name}`: {}", why.message()));
            why.hint().into_iter().fold(error, Diagnostic::help)
        })?;
    }
    Ok(())
}
