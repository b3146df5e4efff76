//! Which relations a query reads, and the order that this gives to views.

use std::collections::HashMap;
use std::ops::ControlFlow;

use sqlparser::ast::{ObjectName, Query, TableFactor, Visit, Visitor};

use crate::{Diagnostic, Name, View, normalize};

/// The tables and views named in `syntax`, leaving out its own common table expressions.
pub fn relations_read(syntax: &impl Visit) -> Vec<ObjectName> {
    let mut finder = Finder::default();
    let _ = syntax.visit(&mut finder);
    finder.found
}

pub(crate) fn has_subquery(syntax: &impl Visit) -> bool {
    struct Search;
    impl Visitor for Search {
        type Break = ();

        fn pre_visit_query(&mut self, _: &Query) -> ControlFlow<()> {
            ControlFlow::Break(())
        }
    }
    syntax.visit(&mut Search).is_break()
}

#[derive(Default)]
struct Finder {
    scopes: Vec<Scope>,
    found: Vec<ObjectName>,
}

/// One query's common table expressions. Each is in scope once its own query has been passed.
struct Scope {
    expressions: Vec<(String, *const Query)>,
    visible: usize,
}

impl Visitor for Finder {
    type Break = ();

    fn pre_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        let tables = query.with.iter().flat_map(|with| &with.cte_tables);
        let expressions: Vec<_> =
            tables.map(|cte| (normalize(&cte.alias.name), &raw const *cte.query)).collect();
        let recursive = query.with.as_ref().is_some_and(|with| with.recursive);
        let visible = if recursive { expressions.len() } else { 0 };
        self.scopes.push(Scope { expressions, visible });
        ControlFlow::Continue(())
    }

    fn post_visit_query(&mut self, query: &Query) -> ControlFlow<()> {
        self.scopes.pop();
        if let Some(Scope { expressions, visible }) = self.scopes.last_mut()
            && expressions.get(*visible).is_some_and(|(_, next)| std::ptr::eq(*next, query))
        {
            *visible += 1;
        }
        ControlFlow::Continue(())
    }

    fn pre_visit_table_factor(&mut self, factor: &TableFactor) -> ControlFlow<()> {
        if let TableFactor::Table { name, args: None, .. } = factor {
            let bare = name.0[0].as_ident().filter(|_| name.0.len() == 1).map(normalize);
            let mut in_scope = self.scopes.iter().flat_map(|it| &it.expressions[..it.visible]);
            if !in_scope.any(|(expression, _)| Some(expression) == bare.as_ref()) {
                self.found.push(name.clone());
            }
        }
        ControlFlow::Continue(())
    }
}

pub(crate) fn by_dependency(views: Vec<View>) -> Result<Vec<View>, Diagnostic> {
    let positions: HashMap<&Name, usize> = views.iter().map(|view| &view.name).zip(0..).collect();
    let inputs = |view: &View| {
        view.inputs().iter().filter_map(|name| positions.get(name).copied()).collect()
    };
    let mut sorter = Sorter {
        inputs: views.iter().map(inputs).collect(),
        rank: vec![None; views.len()],
        placed: 0,
        path: Vec::new(),
    };
    if let Some(cycle) = (0..views.len()).find_map(|view| sorter.place(view).err()) {
        let names: Vec<String> = cycle.iter().map(|&view| views[view].name.to_string()).collect();
        return Err(views[cycle[0]]
            .site
            .error(format!("views read each other in a cycle: {}", names.join(" -> ")))
            .help("make one of them read a table or an earlier view instead"));
    }
    let mut ranked: Vec<_> = sorter.rank.into_iter().zip(views).collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    Ok(ranked.into_iter().map(|(_, view)| view).collect())
}

struct Sorter {
    inputs: Vec<Vec<usize>>,
    rank: Vec<Option<usize>>,
    placed: usize,
    path: Vec<usize>,
}

impl Sorter {
    /// Ranks `view` after its inputs, or returns the cycle that prevents it.
    fn place(&mut self, view: usize) -> Result<(), Vec<usize>> {
        if let Some(start) = self.path.iter().position(|&open| open == view) {
            return Err([&self.path[start..], &[view]].concat());
        }
        if self.rank[view].is_none() {
            self.path.push(view);
            self.inputs[view].clone().into_iter().try_for_each(|input| self.place(input))?;
            self.path.pop();
            self.rank[view] = Some(self.placed);
            self.placed += 1;
        }
        Ok(())
    }
}
