use std::time::Duration;

const FIRST: Duration = Duration::from_millis(50);
const LONGEST: Duration = Duration::from_secs(5);

/// Pauses that double. They are jittered, so that a fleet does not come back all at once.
#[derive(Default)]
pub struct Backoff {
    last: Duration,
}

impl Backoff {
    pub fn pause(&mut self) -> Duration {
        self.last = (2 * self.last).clamp(FIRST, LONGEST);
        self.last.mul_f64(rand::random_range(0.5..1.0))
    }
}
