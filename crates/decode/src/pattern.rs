//! Lines matched by a regular expression, whose named groups are the fields.

use penstock_project::Member;
use regex::{CaptureLocations, Regex};

use crate::fault::Fault;
use crate::rows::{Rows, Slot, each_line};

pub(crate) struct PatternReader {
    pattern: Regex,
    groups: Vec<(usize, Slot)>,
    locations: CaptureLocations,
}

impl PatternReader {
    pub fn new(pattern: &Regex, members: &[Member]) -> Self {
        let names = pattern.capture_names().enumerate();
        let groups = names.filter_map(|(group, name)| Some((group, Slot::named(name?, members))));
        PatternReader {
            pattern: pattern.clone(),
            groups: groups.collect(),
            locations: pattern.capture_locations(),
        }
    }

    pub fn read(&mut self, chunk: &[u8], rows: &mut Rows) {
        each_line(chunk, rows, |rows, span| {
            let line = String::from_utf8_lossy(&chunk[span.bytes()]);
            let found = self.pattern.captures_read(&mut self.locations, &line);
            found.ok_or_else(|| Fault::record("the line does not match `pattern`"))?;
            for (group, slot) in &self.groups {
                let Some((start, end)) = self.locations.get(*group) else { continue };
                let is_text = slot.column.is_none_or(|at| rows.record.columns[at].is_text());
                if is_text || !matches!(&line[start..end], "" | "-") {
                    rows.put(slot, line[start..end].as_bytes())?;
                }
            }
            Ok(())
        });
    }
}
