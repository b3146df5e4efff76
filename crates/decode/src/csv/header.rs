//! Finds a CSV file's delimiter and header, past any title above it.

use std::cmp::Reverse;

use penstock_project::Member;

use super::{Cell, Dialect};
use crate::fault::{Fault, Outcome, excerpt};
use crate::value::number;
use crate::{Error, Target, layout};

const DELIMITERS: [u8; 4] = *b",;\t|";
const RECORDS_EXAMINED: usize = 50;

#[derive(Clone, Debug)]
pub struct CsvLayout {
    pub(crate) dialect: Dialect,
    pub(crate) names: Vec<String>,
    /// Empty in a file without a header.
    pub(crate) header_line: Vec<u8>,
    /// How many cells a record must have. Nameless columns at the end do not count.
    width: usize,
    pub(crate) body_offset: u64,
}

/// One of a file's first records, as one dialect reads it.
struct Line {
    cells: Vec<String>,
    text: Vec<u8>,
    next: usize,
}

impl Line {
    fn filled(&self) -> usize {
        self.cells.iter().filter(|cell| !cell.is_empty()).count()
    }
}

impl CsvLayout {
    /// With no members in `target`, as when inferring them, the file's shape alone decides.
    pub(crate) fn detect(head: &[u8], target: &Target) -> Result<Self, Error> {
        let newline = if layout::ends_lines_with_returns(head) { b'\r' } else { b'\n' };
        // Excel may name the delimiter on a first line of its own.
        let (declared, start) = match head {
            [b's', b'e', b'p', b'=', delimiter, b'\r' | b'\n', ..] => (Some(*delimiter), 5),
            _ => (None, 0),
        };
        let delimiters =
            target.options.delimiter.or(declared).map_or(DELIMITERS.into(), |it| vec![it]);
        let readings = delimiters.into_iter().map(|delimiter| {
            let dialect = Dialect { delimiter, newline };
            (dialect, first_lines(head, start, dialect))
        });
        let members = &target.members;
        let by_names = !members.is_empty() && !target.options.headerless;
        let best = readings.min_by_key(|(_, lines)| {
            let named =
                lines.iter().filter(|_| by_names).map(|it| columns_named(it, members)).max();
            Reverse((named, usual_width(lines)))
        });
        let (dialect, lines) = best.expect("at least one delimiter");
        let header = match lines.first() {
            Some(first) if by_names => Some(header_naming(&lines, first, members)?),
            _ if target.options.headerless => None,
            _ => header_by_shape(&lines),
        };
        let names: Vec<String> = match header {
            Some(header) => header.cells.clone(),
            None if members.is_empty() => vec![String::new(); usual_width(&lines).1],
            None => members.iter().map(|member| member.name.clone()).collect(),
        };
        let width =
            names.iter().rposition(|name| !name.is_empty()).map_or(names.len(), |at| at + 1);
        let number_nameless = |(name, number): (String, usize)| {
            if name.is_empty() { format!("column_{number}") } else { name }
        };
        let names: Vec<String> = names.into_iter().zip(1..).map(number_nameless).collect();
        refuse_ambiguity(&names, members)?;
        Ok(CsvLayout {
            dialect,
            names,
            header_line: header.map(|header| header.text.clone()).unwrap_or_default(),
            width,
            body_offset: header.map_or(start, |header| header.next) as u64,
        })
    }

    /// Where the records start in a chunk found at `offset`.
    pub(crate) fn body_start(&self, offset: u64) -> usize {
        self.body_offset.saturating_sub(offset) as usize
    }

    pub(crate) fn whole_records(&self, bytes: &[u8], offset: u64) -> usize {
        let start = self.body_start(offset);
        bytes.get(start..).map_or(0, |body| start + self.dialect.whole_records(body))
    }

    pub(crate) fn check_width(&self, bytes: &[u8], cells: &[Cell]) -> Outcome {
        let mut surplus = cells.iter().skip(self.names.len());
        if cells.len() >= self.width && surplus.all(|cell| cell.is_blank(bytes)) {
            return Ok(());
        }
        Err(Fault::record(format!("expected {} cells, but found {}", self.width, cells.len())))
    }

    /// Whether the file starts like a table: a header, and most lines as wide as it.
    pub(crate) fn is_regular(&self, head: &[u8]) -> bool {
        let lines = first_lines(head, self.body_start(0), self.dialect);
        let matching = lines.iter().filter(|line| line.cells.len() == self.names.len()).count();
        let has_short_names = self.names.iter().all(|name| name.split(' ').count() <= 4);
        self.names.len() > 1 && has_short_names && 10 * matching >= 9 * lines.len()
    }

    pub(crate) fn is_named(&self, position: usize) -> bool {
        position < self.width
    }
}

fn first_lines(head: &[u8], mut at: usize, dialect: Dialect) -> Vec<Line> {
    let (mut lines, mut cells) = (Vec::new(), Vec::new());
    while at < head.len() && lines.len() < RECORDS_EXAMINED {
        let (span, outcome) = dialect.record(head, &mut at, &mut cells);
        let text = |cell: &Cell| String::from_utf8_lossy(&cell.text(head)).trim().to_owned();
        let cells = cells.iter().map(text).collect();
        let line = Line { cells, text: head[span.bytes()].into(), next: at };
        if outcome.is_ok() && line.filled() > 0 {
            lines.push(line);
        }
    }
    lines
}

/// How many lines share the commonest width above one cell, and that width.
fn usual_width(lines: &[Line]) -> (usize, usize) {
    let count = |width| lines.iter().filter(|line| line.cells.len() == width).count();
    let widths = lines.iter().map(|line| line.cells.len()).filter(|&width| width > 1);
    let usual = widths.map(|width| (count(width), width)).max();
    usual.filter(|&(count, _)| count >= lines.len().min(2)).unwrap_or((0, 1))
}

fn columns_named(line: &Line, members: &[Member]) -> usize {
    line.cells.iter().filter(|cell| column_for(cell, members).is_some()).count()
}

fn header_naming<'a>(
    lines: &'a [Line],
    first: &Line,
    members: &[Member],
) -> Result<&'a Line, Error> {
    let best = lines.iter().min_by_key(|line| Reverse(columns_named(line, members)));
    best.filter(|line| columns_named(line, members) > 0).ok_or_else(|| {
        Error::Unreadable(format!(
            "no CSV header names a column of the table; the first line is `{}`. If the file has \
             no header, set `header = false`; for another delimiter, set `delimiter`",
            excerpt(&first.text)
        ))
    })
}

/// The first line of the usual width that is mostly filled, unless it holds only numbers.
fn header_by_shape(lines: &[Line]) -> Option<&Line> {
    let width = usual_width(lines).1;
    let mut wide =
        lines.iter().filter(|line| line.cells.len() >= width || 2 * line.filled() > width + 1);
    let fullest = wide.clone().map(Line::filled).max()?;
    let line = wide.find(|line| 2 * line.filled() > fullest || line.cells[0].is_empty())?;
    let is_number = |cell: &String| cell.is_empty() || number::float(cell.as_bytes()).is_ok();
    (!line.cells.iter().all(is_number)).then_some(line)
}

/// The column for a header cell: the one of that name, or else of its snake-case spelling.
pub fn column_for(name: &str, members: &[Member]) -> Option<usize> {
    Member::find(members, name).or_else(|| Member::find(members, &name.replace([' ', '-'], "_")))
}

fn refuse_ambiguity(names: &[String], members: &[Member]) -> Result<(), Error> {
    let column = |name: &String| match column_for(name, members) {
        Some(at) => members[at].name.clone(),
        None if members.is_empty() => name.replace([' ', '-'], "_"),
        None => name.clone(),
    };
    let columns: Vec<String> = names.iter().map(column).collect();
    match Member::repeated(columns.iter().map(String::as_str)) {
        Some(at) => Err(Error::Unreadable(format!("the CSV header has `{}` twice", names[at]))),
        None => Ok(()),
    }
}
