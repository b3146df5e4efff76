use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use penstock_engine::Progress;

const LINE_EVERY: Duration = Duration::from_secs(5);

/// A bar on stderr for the step at hand, which is cleared when dropped. Where stderr is no
/// terminal, a long step prints a line now and then.
pub struct Bars(ProgressBar, Mutex<Instant>);

impl Bars {
    pub fn new() -> Self {
        let style =
            ProgressStyle::with_template("{msg:32!} {wide_bar} {decimal_bytes:>9} {eta:>4}");
        let bar = ProgressBar::no_length().with_style(style.expect("a valid template"));
        Bars(bar.with_finish(ProgressFinish::AndClear), Mutex::new(Instant::now()))
    }
}

impl Progress for Bars {
    fn start(&self, label: &str, total: u64) {
        self.0.reset();
        self.0.set_length(total);
        self.0.set_message(label.to_owned());
    }

    fn say(&self, lines: &str) {
        self.0.suspend(|| eprint!("{lines}"));
    }

    fn advance(&self, amount: u64) {
        let Bars(bar, last_line) = self;
        bar.inc(amount);
        if let Ok(mut last_line) = last_line.try_lock()
            && last_line.elapsed() >= LINE_EVERY
            && bar.is_hidden()
        {
            let percent = 100 * bar.position() / bar.length().unwrap_or(0).max(1);
            eprintln!("{}: {}%", bar.message(), percent.min(100));
            *last_line = Instant::now();
        }
    }
}
