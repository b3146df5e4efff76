//! `CREATE MEASURE`: a named aggregate over one relation, for reports.

use sqlparser::ast::{Expr, ObjectName};

use crate::options::Options;
use crate::{Diagnostic, Name, Site, has_subquery, normalize};

#[derive(Clone, Debug)]
pub struct Measure {
    pub name: String,
    pub relation: Name,
    pub value: Expr,
    pub comment: Option<String>,
    pub site: Site,
}

impl Measure {
    pub(crate) fn from_syntax(
        name: &ObjectName,
        site: Site,
        relation: &ObjectName,
        value: Expr,
        mut options: Options,
    ) -> Result<Self, Diagnostic> {
        let name = name.0[0].as_ident().filter(|_| name.0.len() == 1).map(normalize);
        let name = name.ok_or_else(|| site.error("a measure's name has no schema"))?;
        let relation = Name::from_sql(relation)
            .ok_or_else(|| site.error("expected ON and a table or view"))?;
        if has_subquery(&value) {
            return Err(site
                .error("a measure cannot hold a subquery")
                .help("join the other table in a view"));
        }
        let comment = options.take("comment").map(|it| it.value);
        options.finish("measure").map(|()| Measure {
            name,
            relation: relation.without_live(),
            value,
            comment,
            site,
        })
    }
}
