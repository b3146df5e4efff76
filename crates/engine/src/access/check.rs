//! Mistakes in `[roles.NAME]`, which would else grant less or filter less than was meant.

use anyhow::{Context, Result, bail, ensure};
use penstock_project::{Diagnostic, Name, Pattern, Role, Settings};
use penstock_query::{Catalog, Parameter, Session};

use crate::history;

pub(crate) fn check_roles(settings: &Settings, session: &Session, catalog: &Catalog) -> Result<()> {
    settings.roles.iter().try_for_each(|(name, role)| {
        check(role, session, catalog).with_context(|| format!("in the role `{name}`"))
    })
}

fn check(role: &Role, session: &Session, catalog: &Catalog) -> Result<()> {
    let names: Vec<Name> = catalog.names().cloned().chain([history::stale_reads()]).collect();
    for pattern in role.patterns().filter(|it| **it != Pattern::All) {
        if !names.iter().any(|it| pattern.covers(it)) {
            let known = names.iter().filter(|it| **it == it.defined_as()).map(Name::to_string);
            let message = format!("`{pattern}` names no table or view");
            bail!(Diagnostic::new(message).suggest(&pattern.to_string(), known));
        }
    }
    ensure!(
        role.admin.is_empty() || role.filters.is_empty(),
        "an admin reads the history of all rows, so it cannot have `filters`"
    );
    for (pattern, filter) in &role.filters {
        let covered = names.iter().filter(|it| pattern.covers(it) && **it == it.defined_as());
        let mut fitting = covered
            .filter_map(|it| Some((it, catalog.schema(it)?)))
            .filter(|it| filter.columns.iter().all(|column| it.1.field_with_name(column).is_ok()));
        let columns = Vec::from_iter(filter.columns.iter().map(String::as_str)).join("` and `");
        let first =
            fitting.next().with_context(|| format!("nothing in `{pattern}` has `{columns}`"))?;
        for (name, schema) in [first].into_iter().chain(fitting) {
            super::condition(session, filter, &schema, |_| Parameter::new(&(), None))
                .with_context(|| format!("the filter on `{name}`"))?;
        }
    }
    Ok(())
}
