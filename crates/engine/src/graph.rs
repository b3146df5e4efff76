//! Which relations read which.

use std::collections::HashSet;

use penstock_project::Name;

use crate::Engine;

impl Engine {
    /// The materialized views that read `name`, directly or not, in dependency order.
    pub(crate) fn downstream(&self, name: &Name) -> Vec<Name> {
        let table = self.project.definitions.table(name);
        let mut reached: HashSet<Name> =
            table.map_or(vec![name.clone()], |it| it.stored_names()).into_iter().collect();
        let readers = self.views.iter().filter(|view| {
            view.scans.iter().any(|it| reached.contains(&it.input))
                && reached.insert(view.name.clone())
        });
        readers.map(|view| view.name.clone()).collect()
    }

    /// `names`, and all that they and their audits read, directly or not.
    pub(crate) fn upstream(&self, mut names: HashSet<Name>) -> HashSet<Name> {
        for view in self.views.iter().rev() {
            if names.contains(&view.name) {
                names.extend(view.all_scans().map(|scan| scan.input.clone()));
            }
        }
        names
    }
}
