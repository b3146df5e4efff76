use penstock_engine::{Kind, RelationStatus, Status};
use penstock_timeline::Zone;

use super::{Grid, number, open_intervals, printable, size, spans};

pub fn status(status: &Status, zone: Zone) -> String {
    let through = format!("complete through ({zone})");
    let headings = [
        ("name", false),
        ("kind", false),
        ("rows", true),
        ("rejected", true),
        ("size", true),
        (&through, false),
    ];
    let mut grid = Grid::new(headings);
    let mut notes = String::new();
    for relation in &status.relations {
        let kind = match relation.kind {
            Kind::Table => "table",
            Kind::KeyedTable => "keyed table",
            Kind::MaterializedView => "materialized view",
            Kind::View => "view",
        };
        let through = match relation.complete_through {
            Some(time) => Some(zone.format(time.0)),
            None => (relation.is_current && relation.kind != Kind::View)
                .then(|| "all of its input".into()),
        };
        let figures = [
            relation.rows.map(number),
            relation.rejected.map(number),
            relation.bytes.map(size),
            through,
        ];
        grid.push(
            [relation.name.clone(), kind.into()]
                .into_iter()
                .chain(figures.map(Option::unwrap_or_default)),
        );
        notes
            .extend(remarks(relation, zone).map(|remark| format!("{}: {remark}\n", relation.name)));
    }
    notes.extend(status.notes.iter().map(|note| format!("{note}\n")));
    grid.take_text() + if notes.is_empty() { "" } else { "\n" } + &printable(&notes)
}

fn remarks(relation: &RelationStatus, zone: Zone) -> impl Iterator<Item = String> {
    let ranges = if relation.failed.is_empty() { &relation.due } else { &relation.failed };
    let held = relation.held_back_by.as_ref().map(|why| match ranges.is_empty() {
        true => why.clone(),
        false => format!("{why} ({})", spans(ranges, zone)),
    });
    let open = relation.open.map(|open| format!("not yet {}", open_intervals(&open, zone)));
    let frozen = relation
        .frozen_before
        .map(|it| format!("frozen before {}, as its input has expired", zone.format(it.0)));
    let expired =
        relation.expired_before.map(|it| format!("rows before {} have expired", zone.format(it.0)));
    [held, open, frozen, expired].into_iter().flatten()
}
