//! Example projects and their data, for `penstock demo` and the benchmarks. The same settings
//! give the same bytes.

mod adtech;
mod cdn;
mod draw;
mod shapes;

use std::io::{self, BufWriter};
use std::path::Path;

use draw::Draw;

pub struct Example {
    pub name: &'static str,
    pub queries: Queries,
    /// Writes the data, and returns the definitions.
    generate: fn(&Path, &mut Draw) -> io::Result<String>,
}

pub const EXAMPLES: [Example; 6] = [
    Example { name: "adtech", queries: adtech::QUERIES, generate: adtech::in_order },
    Example { name: "cdn", queries: cdn::QUERIES, generate: cdn::generate },
    Example { name: "narrow", queries: shapes::QUERIES, generate: shapes::narrow },
    Example { name: "wide", queries: shapes::QUERIES, generate: shapes::wide },
    Example { name: "nested", queries: shapes::QUERIES, generate: shapes::nested },
    Example { name: "shuffled", queries: adtech::QUERIES, generate: adtech::shuffled },
];

/// Queries that show what a project is for.
pub struct Queries {
    pub report: &'static str,
    /// On one line, without quotes, so that it can be pasted into a shell.
    pub live: &'static str,
}

#[derive(Clone, Copy)]
pub struct Traffic {
    pub rows: u64,
    pub seed: u64,
    /// The events are spread evenly over `span_millis` from this instant.
    pub start_millis: i64,
    pub span_millis: u64,
}

impl Example {
    /// Writes the project into `folder`.
    pub fn write(&self, folder: &Path, traffic: Traffic) -> io::Result<()> {
        let data = folder.join("data");
        fs_err::create_dir_all(&data)?;
        let definitions = (self.generate)(&data, &mut Draw::new(traffic))?;
        fs_err::write(folder.join(format!("{}.sql", self.name)), definitions)?;
        fs_err::write(folder.join("penstock.toml"), format!("name = \"{}\"\n", self.name))
    }

    /// The events of `traffic`, as lines for each table. `scratch` is a folder to work in.
    pub fn events(&self, traffic: Traffic, scratch: &Path) -> io::Result<Vec<(String, Vec<u8>)>> {
        (self.generate)(scratch, &mut Draw::new(traffic))?;
        let mut events = Vec::new();
        for entry in fs_err::read_dir(scratch)? {
            let entry = entry?;
            if let Some((table, "jsonl" | "log")) =
                entry.file_name().to_string_lossy().split_once('.')
            {
                events.push((table.into(), fs_err::read(entry.path())?));
            }
        }
        Ok(events)
    }
}

fn create(data: &Path, name: &str) -> io::Result<BufWriter<fs_err::File>> {
    Ok(BufWriter::with_capacity(1 << 20, fs_err::File::create(data.join(name))?))
}
