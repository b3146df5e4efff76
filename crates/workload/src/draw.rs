//! Seeded values with the skew of real traffic.

use std::fmt::Display;

use chrono::{DateTime, SecondsFormat, Utc};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::Traffic;

const PLATFORMS: [&str; 4] = [
    "Linux; Android 15",
    "iPhone; CPU iPhone OS 19_1 like Mac OS X",
    "Windows NT 10.0; Win64; x64",
    "Macintosh; Intel Mac OS X 15_2",
];

pub(crate) struct Draw {
    pub random: SmallRng,
    pub traffic: Traffic,
}

impl Draw {
    pub fn new(traffic: Traffic) -> Self {
        Draw { random: SmallRng::seed_from_u64(traffic.seed), traffic }
    }

    pub fn below(&mut self, limit: u64) -> u64 {
        self.random.random_range(0..limit)
    }

    /// Small values are far more common than large ones.
    pub fn skewed(&mut self, limit: u64) -> u64 {
        let uniform: f64 = self.random.random();
        (limit as f64 * uniform * uniform * uniform) as u64
    }

    pub fn one_of<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.skewed(choices.len() as u64) as usize]
    }

    pub fn chance(&mut self, percent: u64) -> bool {
        self.below(100) < percent
    }

    /// The time of a row, in milliseconds: in order, give or take two seconds.
    pub fn moment(&mut self, row: u64) -> i64 {
        let Traffic { rows, start_millis, span_millis, .. } = self.traffic;
        let elapsed = u128::from(row) * u128::from(span_millis) / u128::from(rows);
        start_millis + elapsed as i64 + self.below(2000) as i64
    }

    pub fn user_agent(&mut self) -> String {
        let (platform, build) = (self.one_of(&PLATFORMS), 150 - self.skewed(40));
        format!("Mozilla/5.0 ({platform}) AppleWebKit/537.36 Chrome/{build}.0.0.0")
    }
}

pub(crate) fn time(millis: i64) -> DateTime<Utc> {
    DateTime::from_timestamp_millis(millis).unwrap_or_default()
}

pub(crate) fn iso(millis: i64) -> String {
    time(millis).to_rfc3339_opts(SecondsFormat::Millis, true)
}

pub(crate) fn address(user: u64) -> impl Display {
    std::net::Ipv4Addr::from_bits(10 << 24 | user as u32)
}
