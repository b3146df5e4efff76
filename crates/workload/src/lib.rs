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
    /// A query that shows what the project is for.
    pub report: &'static str,
    /// Writes the data, and returns the definitions.
    generate: fn(&Path, &mut Draw) -> io::Result<String>,
}

pub const EXAMPLES: [Example; 6] = [
    Example { name: "adtech", report: adtech::REPORT, generate: adtech::in_order },
    Example { name: "cdn", report: cdn::REPORT, generate: cdn::generate },
    Example { name: "narrow", report: shapes::REPORT, generate: shapes::narrow },
    Example { name: "wide", report: shapes::REPORT, generate: shapes::wide },
    Example { name: "nested", report: shapes::REPORT, generate: shapes::nested },
    Example { name: "shuffled", report: adtech::REPORT, generate: adtech::shuffled },
];

#[derive(Clone, Copy)]
pub struct Traffic {
    pub rows: u64,
    pub seed: u64,
    /// The events are spread evenly over `hours` from this instant, in milliseconds.
    pub start_millis: i64,
    pub hours: u32,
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
}

fn create(data: &Path, name: &str) -> io::Result<BufWriter<fs_err::File>> {
    Ok(BufWriter::with_capacity(1 << 20, fs_err::File::create(data.join(name))?))
}
