use unicode_width::UnicodeWidthStr;

/// One very long value must not pad every other row to its length.
const WIDEST_PADDING: usize = 120;

/// Rows in aligned columns under a heading.
pub struct Grid {
    rows: Vec<Vec<String>>,
    right_aligned: Vec<bool>,
    /// Fixed once the first rows have been taken.
    widths: Option<Vec<usize>>,
}

impl Grid {
    /// Each column's heading, and whether it is aligned to the right.
    pub fn new<'a>(columns: impl IntoIterator<Item = (&'a str, bool)>) -> Self {
        let (headings, right_aligned): (Vec<&str>, _) = columns.into_iter().unzip();
        let mut grid = Grid { rows: Vec::new(), right_aligned, widths: None };
        grid.push(headings);
        grid
    }

    pub fn push<S: AsRef<str>>(&mut self, cells: impl IntoIterator<Item = S>) {
        self.rows.push(cells.into_iter().map(|cell| escape_controls(cell.as_ref())).collect());
    }

    /// The rows pushed since the last call.
    pub fn take_text(&mut self) -> String {
        let widths = self.widths.get_or_insert_with(|| {
            let widest = |at: usize| self.rows.iter().map(|row| row[at].width()).max().unwrap_or(0);
            let widths: Vec<usize> =
                (0..self.right_aligned.len()).map(|at| widest(at).min(WIDEST_PADDING)).collect();
            self.rows.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect());
            widths
        });
        let mut text = String::new();
        for row in self.rows.drain(..) {
            let mut line = String::new();
            for ((cell, width), is_right) in row.iter().zip(&*widths).zip(&self.right_aligned) {
                let padding = " ".repeat(width.saturating_sub(cell.width()));
                line.extend(if *is_right {
                    [&padding, cell, "  "]
                } else {
                    [cell, &padding, "  "]
                });
            }
            text.extend([line.trim_end(), "\n"]);
        }
        text
    }
}

fn escape_controls(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for letter in text.chars() {
        if letter.is_control() { shown.extend(letter.escape_default()) } else { shown.push(letter) }
    }
    shown
}
