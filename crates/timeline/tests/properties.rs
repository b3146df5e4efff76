//! Each type against a model simple enough to be plainly right.

use chrono::{DateTime, Days, Months, TimeZone, Timelike, Utc};
use chrono_tz::Tz;
use penstock_timeline::*;
use rand::prelude::*;

const ZONES: [&str; 6] = [
    "UTC",
    "America/New_York",
    "Asia/Kolkata",
    "Australia/Lord_Howe",
    "America/Havana",
    "America/Santiago",
];

fn at(text: &str) -> Instant {
    text.parse::<DateTime<Utc>>().unwrap().timestamp_micros()
}

fn in_zone(instant: Instant, zone: &str) -> DateTime<Tz> {
    zone.parse::<Tz>().unwrap().timestamp_micros(instant).unwrap()
}

/// A quarter of an hour near one of 2024's clock changes or month ends.
fn tricky_instant(random: &mut StdRng) -> Instant {
    let days = ["03-10", "11-03", "04-07", "10-06", "09-08", "01-31", "02-29"];
    let day = at(&format!("2024-{}T00:00:00Z", days.choose(random).unwrap()));
    day + random.random_range(-200..200) * 15 * MINUTE
}

fn small_set(random: &mut StdRng) -> RangeSet {
    let ranges = random.random_range(0..6);
    (0..ranges)
        .map(|_| Range::new(random.random_range(0..40), random.random_range(0..40)))
        .collect()
}

#[test]
fn range_sets_behave_as_sets_of_points() {
    let mut random = StdRng::seed_from_u64(1);
    for _ in 0..500 {
        let (a, b) = (small_set(&mut random), small_set(&mut random));
        assert!(a.coarsen(2).iter().count() <= 2);
        for point in 0..40 {
            let [in_a, in_b] = [&a, &b].map(|set| set.iter().any(|range| range.contains(point)));
            assert_eq!(a.union(&b).contains(point), in_a || in_b);
            assert_eq!(a.intersect(&b).contains(point), in_a && in_b);
            assert_eq!(a.subtract(&b).contains(point), in_a && !in_b);
            assert!(a.coarsen(2).contains(point) || !in_a);
        }
    }
}

#[test]
fn days_have_23_and_25_hours_and_start_at_half_past() {
    let day = |zone: &str, instant| Bucket::day(zone.parse().unwrap()).around(at(instant));
    let range = |start, end| Range::new(at(start), at(end));
    assert_eq!(
        day("America/New_York", "2024-03-10T12:00:00Z"),
        range("2024-03-10T05:00:00Z", "2024-03-11T04:00:00Z")
    );
    assert_eq!(
        day("America/New_York", "2024-11-03T12:00:00Z"),
        range("2024-11-03T04:00:00Z", "2024-11-04T05:00:00Z")
    );
    assert_eq!(
        day("Asia/Kolkata", "2024-03-01T12:00:00Z"),
        range("2024-02-29T18:30:00Z", "2024-03-01T18:30:00Z")
    );
}

#[test]
fn buckets_tile_time_and_follow_the_wall_clock() {
    let mut random = StdRng::seed_from_u64(2);
    for _ in 0..5000 {
        let name = *ZONES.choose(&mut random).unwrap();
        let stride =
            *["10 minutes", "hour", "6 hours", "day", "month"].choose(&mut random).unwrap();
        let bucket = Bucket::binning(stride.parse().unwrap(), None, name.parse().unwrap()).unwrap();
        let instant = tricky_instant(&mut random);
        let range = bucket.around(instant);
        assert!(range.contains(instant), "{name} {stride} {instant}");
        assert_eq!(bucket.around(range.start), range, "{name} {stride} {instant}");
        assert_eq!(bucket.around(range.end - 1), range, "{name} {stride} {instant}");
        let [before, first, last, after] = [range.start - 1, range.start, range.end - 1, range.end]
            .map(|instant| in_zone(instant, name));
        match stride {
            "day" => {
                assert_eq!(first.date_naive(), last.date_naive());
                assert!(before.date_naive() < first.date_naive());
                assert!(last.date_naive() < after.date_naive());
            }
            "6 hours" => assert_eq!(first.hour() / 6, last.hour() / 6),
            _ => {}
        }
    }
}

#[test]
fn shifts_cover_calendar_arithmetic_in_both_directions() {
    let mut random = StdRng::seed_from_u64(3);
    for _ in 0..20_000 {
        let name = *ZONES.choose(&mut random).unwrap();
        let period = Period {
            months: random.random_range(0..2),
            days: random.random_range(0..3),
            micros: random.random_range(-1..2) * 90 * MINUTE,
        };
        let from = tricky_instant(&mut random);
        let Some(to) = in_zone(from, name)
            .checked_add_months(Months::new(period.months as u32))
            .and_then(|time| time.checked_add_days(Days::new(period.days as u64)))
            .map(|time| time.timestamp_micros() + period.micros)
        else {
            continue;
        };
        let mut around = |instant: Instant| {
            let [before, after] = [(); 2].map(|_| random.random_range(0..100) * 15 * MINUTE);
            Range::new(instant - before, instant + after + 1)
        };
        let map = TimeMap::IDENTITY.then(&[Step::Shift(period, name.parse().unwrap())]);
        assert!(map.needs(around(from)).contains(to), "{name} {period} {from}");
        assert!(map.affects(around(to)).contains(from), "{name} {period} {from}");
    }
}

#[test]
fn a_click_in_hour_11_reaches_back_to_hour_10() {
    let within = vec![Step::Shift(Period::micros(45 * MINUTE), Zone::UTC)];
    let clicks = TimeMap { earliest: Some(vec![]), latest: Some(within) };
    let click = 11 * HOUR + 5 * MINUTE;
    let stale = Bucket::hour(Zone::UTC).round_out(clicks.affects(Range::new(click, click + 1)));
    assert_eq!(stale, Range::new(10 * HOUR, 12 * HOUR));
    assert_eq!(clicks.affects(Range::NULL), Range::NULL);
}

#[test]
fn change_history_stays_small_and_never_forgets() {
    let mut random = StdRng::seed_from_u64(4);
    let mut changes = Changes::default();
    let points: Vec<Instant> = (0..1500).map(|_| random.random_range(0..1_000_000)).collect();
    for (version, &point) in (1..).zip(&points) {
        changes.record(version, &Range::new(point, point + 1).into());
    }
    assert!(changes.since(0).iter().count() <= 512);
    for seen in [0, 700, 1490] {
        let since = changes.since(seen as u64);
        assert!(points[seen..].iter().all(|&point| since.contains(point)));
    }
    assert_eq!(changes.since(1490).iter().count(), 10);
}
