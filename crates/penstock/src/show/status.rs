use penstock_engine::{Drift, Kind, RelationStatus, SenderState, SenderStatus, Status};
use penstock_timeline::Zone;

use super::{Grid, audit, count, number, open_intervals, printable, size, spans};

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
            None if relation.topic.is_some() => {
                relation.is_current.then(|| "what it has read of its topic".into())
            }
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
    let kept = relation.kept_before.map(|it| {
        format!(
            "intervals before {} stay as an earlier definition published them",
            zone.format(it.0)
        )
    });
    let is_final = relation.final_before.map(|it| format!("final before {}", zone.format(it.0)));
    let late = relation.late.as_ref().map(|late| {
        let events =
            (late.events > 0).then(|| format!(", with {}", count(late.events, "late event")));
        format!(
            "leaves out what has changed in its input for {}{}",
            spans(&late.ranges, zone),
            events.unwrap_or_default()
        )
    });
    let backfill = relation.backfill.as_ref().map(|it| {
        format!("a backfill is {}% done; left: {}", it.percent_done, spans(&it.left, zone))
    });
    let rollback =
        relation.rollback_until.map(|it| format!("can be rolled back until {}", zone.format(it.0)));
    let ignored = (!relation.ignores_changes.is_empty()).then(|| {
        format!("published intervals ignore changes in {}", relation.ignores_changes.join(", "))
    });
    let others = [
        backfill,
        open,
        frozen,
        expired,
        kept,
        is_final,
        ignored,
        late,
        rollback,
        drift(&relation.drift),
    ];
    let audits = relation.audits.iter().flat_map(move |it| audit(it, zone));
    let sources =
        senders(&relation.senders, zone).into_iter().chain(relation.warnings.iter().cloned());
    held.into_iter().chain(sources).chain(audits).chain(others.into_iter().flatten())
}

/// Those that are not current.
fn senders(all: &[SenderStatus], zone: Zone) -> Vec<String> {
    const MOST_SHOWN: usize = 10;
    let describe = |it: &SenderStatus| {
        let through = it.through.map_or("has not caught up yet".into(), |it| {
            format!("has sent through {}", zone.format(it.0))
        });
        let (name, lets_go_at) = (it.name.replace('\n', "\\n"), zone.format(it.lets_go_at.0));
        match it.state {
            SenderState::TimedOut => format!(
                "{name} {through}; by `source_timeout` it is not waited for since {lets_go_at}"
            ),
            _ => format!("{name} {through}; without progress it is waited for until {lets_go_at}"),
        }
    };
    let lagging: Vec<_> = all.iter().filter(|it| it.state != SenderState::Current).collect();
    let more = (lagging.len() > MOST_SHOWN)
        .then(|| format!("{} more senders are not current", lagging.len() - MOST_SHOWN));
    lagging.into_iter().take(MOST_SHOWN).map(describe).chain(more).collect()
}

fn drift(fields: &[Drift]) -> Option<String> {
    const MOST_SHOWN: usize = 10;
    let describe = |it: &Drift| {
        let name = if it.field == "*" { "others" } else { &it.field };
        format!(
            "{name:.60} ({}{})",
            count(it.count, "row"),
            if it.is_declared { " whose value is not in the column" } else { "" }
        )
    };
    let more =
        (fields.len() > MOST_SHOWN).then(|| format!("and {} more", fields.len() - MOST_SHOWN));
    let shown: Vec<String> = fields.iter().take(MOST_SHOWN).map(describe).chain(more).collect();
    (!shown.is_empty()).then(|| {
        format!("undeclared fields, kept in `_extra`: {}", shown.join(", ").replace('\n', "\\n"))
    })
}
