//! One table of JSON events in three shapes: narrow, wide and nested.

use std::io::{self, Write};
use std::path::Path;

use crate::draw::{Draw, address, iso};
use crate::{Queries, create};

pub(crate) const QUERIES: Queries = Queries {
    report: "SELECT * FROM events_hourly ORDER BY hour LIMIT 8",
    live: "SELECT * FROM events_hourly_live ORDER BY hour DESC LIMIT 4",
};

const DIMENSIONS: u64 = 74;
const METRICS: u64 = 55;

/// Writes events whose fields after `ts` come from `fields`, and defines a table for them.
fn events(
    data: &Path,
    draw: &mut Draw,
    columns: &[String],
    fields: impl Fn(&mut dyn Write, &mut Draw) -> io::Result<()>,
) -> io::Result<String> {
    let mut file = create(data, "events.jsonl")?;
    for row in 0..draw.traffic.rows {
        write!(file, r#"{{"ts":"{}""#, iso(draw.moment(row)))?;
        fields(&mut file, draw)?;
        writeln!(file, "}}")?;
    }
    file.flush()?;
    Ok(format!(
        "CREATE TABLE events (\n    ts TIMESTAMP NOT NULL,\n    {}\n) WITH (time = 'ts', files = 'data/events*.jsonl');\n\n\
         CREATE MATERIALIZED VIEW events_hourly AS\n\
         SELECT date_trunc('hour', ts) AS hour, count(*) AS events\nFROM events\nGROUP BY 1;\n",
        columns.join(",\n    ")
    ))
}

pub(crate) fn narrow(data: &Path, draw: &mut Draw) -> io::Result<String> {
    events(data, draw, &["sensor BIGINT".into(), "value DOUBLE".into()], |out, draw| {
        write!(
            out,
            r#","sensor":{},"value":{}"#,
            draw.below(5000),
            draw.below(100_000) as f64 / 100.0
        )
    })
}

pub(crate) fn wide(data: &Path, draw: &mut Draw) -> io::Result<String> {
    let dimensions = (0..DIMENSIONS).map(|nth| format!("dimension_{nth} TEXT"));
    let metrics = (0..METRICS)
        .map(|nth| format!("metric_{nth} {}", if nth % 3 == 0 { "DOUBLE" } else { "BIGINT" }));
    events(data, draw, &dimensions.chain(metrics).collect::<Vec<_>>(), |out, draw| {
        for nth in 0..DIMENSIONS {
            write!(out, r#","dimension_{nth}":"v{}""#, draw.skewed(4 << (nth % 12)))?;
        }
        (0..METRICS).try_for_each(|nth| match nth % 3 {
            0 => write!(out, r#","metric_{nth}":{}"#, draw.below(100_000) as f64 / 100.0),
            _ => write!(out, r#","metric_{nth}":{}"#, draw.skewed(10 << (nth % 16))),
        })
    })
}

pub(crate) fn nested(data: &Path, draw: &mut Draw) -> io::Result<String> {
    let columns = [
        "visitor STRUCT<id BIGINT, ip TEXT, agent TEXT, geo STRUCT<country TEXT, lat DOUBLE, lon DOUBLE>>",
        "tags ARRAY<TEXT>",
        "items ARRAY<STRUCT<sku TEXT, quantity INT, price DECIMAL(9, 2)>>",
        "context JSON",
    ];
    events(data, draw, &columns.map(String::from), |out, draw| {
        let (id, country) =
            (draw.skewed(3_000_000), draw.one_of(&["US", "GB", "DE", "BR", "IN", "JP"]));
        let [lat, lon] = [90, 180].map(|limit| draw.below(limit * 100) as f64 / 100.0);
        write!(
            out,
            r#","visitor":{{"id":{id},"ip":"{}","agent":"{}","#,
            address(id),
            draw.user_agent()
        )?;
        write!(out, r#""geo":{{"country":"{country}","lat":{lat},"lon":{lon}}}}}"#)?;
        let tags: Vec<String> =
            (0..draw.below(4)).map(|_| format!(r#""tag{}""#, draw.skewed(200))).collect();
        let count = draw.below(4);
        let mut item = || {
            let (sku, quantity, cents) =
                (draw.skewed(50_000), 1 + draw.skewed(9), draw.skewed(50_000));
            format!(
                r#"{{"sku":"SKU-{sku}","quantity":{quantity},"price":{}.{:02}}}"#,
                cents / 100,
                cents % 100
            )
        };
        let items: Vec<String> = (0..count).map(|_| item()).collect();
        write!(out, r#","tags":[{}],"items":[{}]"#, tags.join(","), items.join(","))?;
        write!(
            out,
            r#","context":{{"experiment_{}":"{}"}}"#,
            draw.skewed(300),
            draw.one_of(&["a", "b"])
        )
    })
}
