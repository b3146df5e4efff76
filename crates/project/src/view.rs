use penstock_timeline::Period;
use sqlparser::ast::Query;

use crate::options::Options;
use crate::{Audit, Diagnostic, Name, Retention, Script, Site};

#[derive(Clone, Debug)]
pub struct View {
    pub name: Name,
    pub site: Site,
    pub comment: Option<String>,
    pub materialized: bool,
    pub query: Box<Query>,
    /// The `time` option, which overrides the inferred time column.
    pub time: Option<(String, Site)>,
    /// The `every` option, which overrides the inferred interval.
    pub every: Option<(Period, Site)>,
    pub retention: Option<Retention>,
    pub audits: Vec<Audit>,
    pub script: Option<Script>,
    /// As written: reading it takes the project's zone.
    pub rebuild_from: Option<(String, Site)>,
    pub final_after: Option<(Period, Site)>,
    /// Where `refresh = 'incremental'` stands.
    pub must_be_incremental: Option<Site>,
    /// The inputs whose changes leave published intervals as they are.
    pub ignore_changes: Option<(Vec<Name>, Site)>,
}

impl View {
    pub(crate) fn plain(name: Name, site: Site, query: Box<Query>) -> Self {
        View {
            comment: None,
            name,
            site,
            materialized: false,
            query,
            time: None,
            every: None,
            retention: None,
            audits: Vec::new(),
            script: None,
            rebuild_from: None,
            final_after: None,
            must_be_incremental: None,
            ignore_changes: None,
        }
    }

    /// It comes with a keyed table, and no file defines it.
    pub fn is_history(&self) -> bool {
        self.name.name.ends_with("_history")
    }

    pub(crate) fn from_syntax(
        name: Name,
        site: Site,
        materialized: bool,
        query: Box<Query>,
        mut options: Options,
        root: &std::path::Path,
    ) -> Result<Self, Diagnostic> {
        let comment = options.take("comment").map(|setting| setting.value);
        let mut view = View { comment, materialized, ..View::plain(name, site, query) };
        if !materialized {
            return options.finish("view that is not materialized").map(|()| view);
        }
        let mut text = |name| options.take(name).map(|it| (it.value, it.value_site));
        (view.time, view.rebuild_from) = (text("time"), text("rebuild_from"));
        let mut period = |name| options.read(name, |it| Ok((it.period()?, it.value_site.clone())));
        (view.every, view.final_after) = (period("every")?, period("final_after")?);
        view.retention = options.read("retention", Retention::read)?;
        let modes = [("auto", false), ("incremental", true)];
        view.must_be_incremental = options
            .read("refresh", |it| Ok(it.one_of(&modes)?.then(|| it.value_site.clone())))?
            .flatten();
        view.ignore_changes = options.take("ignore_changes").map(|it| {
            (it.value.split(',').map(|name| Name::parse(name.trim())).collect(), it.value_site)
        });
        view.audits = Audit::of_options(&view.name, &mut options)?;
        view.script = Script::of_options(&mut options, root)?;
        options.finish("materialized view").map(|()| view)
    }

    /// What its query and its audits read, apart from the view itself in an audit.
    pub fn inputs(&self) -> Vec<Name> {
        let names = |query: &Query| {
            let read = crate::relations_read(query).into_iter();
            read.filter_map(|name| Some(Name::from_sql(&name)?.without_live()))
        };
        let audited = self.audits.iter().filter_map(Audit::query).flat_map(names);
        names(&self.query).chain(audited.filter(|name| *name != self.name)).collect()
    }
}
