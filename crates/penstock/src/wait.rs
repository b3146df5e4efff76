//! `penstock wait`.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use penstock_engine::{Host, Outstanding};
use penstock_timeline::RangeSet;

use crate::arguments::Wait;
use crate::commands::Order;

const POLL_EVERY: Duration = Duration::from_millis(250);
/// Without a server, each look opens the project. It takes at most one part in this many of the time.
const DUTY: u32 = 10;

pub fn run(
    Wait { relation, through, timeout }: Wait,
    environment: Option<&str>,
    host: &Host,
) -> Result<()> {
    let (started, mut told) = (Instant::now(), String::new());
    // Late events may never let all of it be current at once, so each range need be so only once.
    let (mut awaited, mut since) = (RangeSet::all(), None);
    loop {
        let (order, asked) = (
            Order::Outstanding { relation: relation.clone(), through: through.clone(), since },
            Instant::now(),
        );
        let Outstanding { ranges, why, now } =
            serde_json::from_str(&crate::outcome(order, environment, host)?.stdout)?;
        (awaited, since) = (awaited.intersect(&ranges), since.or(Some(now)));
        if awaited.is_empty() {
            return Ok(());
        }
        let left = timeout.map_or(Duration::MAX, |it| it.saturating_sub(started.elapsed()));
        if left.is_zero() {
            bail!("{relation} is not complete through {through}: {why}");
        }
        if why != told {
            eprint!("{}", crate::show::text([format!("waiting for {relation}: {why}")]));
            told = why;
        }
        std::thread::sleep(POLL_EVERY.max(DUTY * asked.elapsed()).min(left));
    }
}
