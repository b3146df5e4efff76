use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use penstock_engine::Progress;

/// A bar on stderr for the step at hand. It is drawn only on a terminal, and cleared when dropped.
pub struct Bars(ProgressBar);

impl Bars {
    pub fn new() -> Self {
        let style =
            ProgressStyle::with_template("{msg:32!} {wide_bar} {decimal_bytes:>9} {eta:>4}");
        Bars(
            ProgressBar::no_length()
                .with_style(style.expect("a valid template"))
                .with_finish(ProgressFinish::AndClear),
        )
    }
}

impl Progress for Bars {
    fn start(&self, label: &str, total: u64) {
        self.0.reset();
        self.0.set_length(total);
        self.0.set_message(label.to_owned());
    }

    fn advance(&self, amount: u64) {
        self.0.inc(amount);
    }
}
