//! `penstock test`: each case runs the real engine in a lake of its own, at its own clock.

mod compare;

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use penstock_decode::parse_time;
use penstock_project::{
    Case, CaseRows, Definitions, Diagnostic, Member, Name, Project, Table, View,
};
use penstock_timeline::ManualClock;

pub use compare::Difference;

use crate::{Access, Caller, Engine, Host, LoadSource, Statement};

/// Everything has closed by then.
const DEFAULT_CLOCK: &str = "2100-01-01";
/// For the tables that go by `_ingested_at`.
const DEFAULT_ARRIVAL: &str = "2000-01-01";

impl Engine {
    /// `None` if the view gives the expected rows.
    pub fn run_case(&self, case: &Case, host: &Host) -> Result<Option<Difference>> {
        let time = |given: &Option<String>, default| {
            parse_time(given.as_deref().unwrap_or(default), self.zone()).map_err(anyhow::Error::msg)
        };
        let (now, arrival) =
            (time(&case.clock, DEFAULT_CLOCK)?, time(&case.ingested_at, DEFAULT_ARRIVAL)?);
        let clock = Arc::new(ManualClock::new(now));
        let host = Host { clock: clock.clone(), ..host.clone() };
        let folder = tempfile::tempdir()?;
        let mut settings = self.project.settings.clone();
        settings.lake = "lake".into();
        settings.roles.clear();
        settings.sinks.clear();
        let project = Project {
            root: folder.path().into(),
            settings,
            definitions: self.definitions_for(case)?,
            sources: Vec::new(),
        };
        let engine = Engine::new(project, Access::Write, &host, None)?;
        for (name, rows) in &case.inputs {
            let path = folder.path().join(name.to_string().replace('.', "_"));
            fs_err::write(&path, &rows.text)?;
            let is_timed =
                engine.project.definitions.table(name).is_some_and(|it| it.time.is_some());
            clock.jump(if is_timed { now } else { arrival });
            let loaded = engine.load(&name.to_string(), vec![LoadSource::File(path)], None, &())?;
            if let Some(note) = loaded.first_rejects.first() {
                bail!("a row of the input is rejected: {note}");
            }
        }
        clock.jump(now);
        engine.trust_clock();
        let mut undeclared = Vec::new();
        for table in engine.status()?.relations {
            undeclared.extend(
                table
                    .drift
                    .iter()
                    .map(|it| format!("`{}` has no column `{}`", table.name, it.field)),
            );
            if let Some(mistake) = undeclared
                .last()
                .filter(|_| !table.drift.is_empty() && self.view_named(&table.name).is_ok())
            {
                bail!("{mistake}");
            }
        }
        let report = engine.refresh_all(None, &())?;
        if let Some((name, why)) = report.failures().next() {
            let samples =
                report.views.iter().filter(|it| it.name == name).flat_map(|it| &it.audits);
            let samples: String =
                samples.flat_map(|it| &it.samples).map(|row| format!("\n  {row}")).collect();
            bail!("{name}: {why}{samples}");
        }
        let Name { schema, name } = &case.view;
        let query = Statement::parse(&format!("SELECT * FROM \"{schema}\".\"{name}\""))?.remove(0);
        let answer = engine.query(query, &Caller::command_line())?;
        Ok(compare::rows(answer, &case.expected, self.zone())?
            .map(|it| Difference { undeclared, ..it }))
    }

    /// What the case's view needs. A view that is given rows becomes a table.
    fn definitions_for(&self, case: &Case) -> Result<Definitions> {
        let all = &self.project.definitions;
        if all.views.iter().all(|view| view.name != case.view) {
            let (name, known) =
                (case.view.to_string(), all.views.iter().map(|it| it.name.to_string()));
            return Err(Diagnostic::new(format!("`{name}` is not a view"))
                .suggest(&name, known)
                .into());
        }
        let given =
            |name: &Name| case.inputs.iter().find(|(input, _)| input == name).map(|it| &it.1);
        let (mut needed, mut definitions) =
            (HashSet::from([case.view.clone()]), Definitions::default());
        for view in all.views.iter().rev() {
            if !needed.contains(&view.name) {
                continue;
            }
            match self
                .views
                .iter()
                .find(|it| it.name == view.name)
                .filter(|it| it.name != case.view && given(&it.name).is_some())
            {
                Some(stored) => {
                    let members =
                        stored.spec.schema.fields().iter().map(|it| Member::of_field(it)).collect();
                    definitions.tables.push(Table::of_members(
                        view.name.clone(),
                        &view.site,
                        members,
                        stored.spec.time_position(),
                    ));
                }
                None => {
                    needed.extend(view.inputs());
                    let timeless = View {
                        retention: None,
                        rebuild_from: None,
                        final_after: None,
                        must_be_incremental: None,
                        ignore_changes: None,
                        ..view.clone()
                    };
                    definitions.views.insert(0, timeless);
                }
            }
        }
        let is_needed =
            |table: &&Table| table.stored_names().iter().any(|name| needed.contains(name));
        definitions
            .tables
            .extend(all.tables.iter().filter(is_needed).map(|it| for_case(it, given(&it.name))));
        for (input, _) in &case.inputs {
            let is_read = definitions.table(input).is_some();
            ensure!(
                is_read,
                "`{input}` is not a table or materialized view that `{}` reads",
                case.view
            );
        }
        Ok(definitions)
    }
}

/// Unless the rows are log lines, their text tells their format.
fn for_case(table: &Table, rows: Option<&CaseRows>) -> Table {
    let mut table = Table {
        files: Vec::new(),
        topic: None,
        replica: None,
        retention: None,
        rejected_retention: None,
        ..table.clone()
    };
    table.input.format.take_if(|format| !format.is_log() || rows.is_some_and(|it| it.is_json));
    table
}
