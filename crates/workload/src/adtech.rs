use std::io::{self, Write};
use std::path::Path;

use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};

use crate::draw::{Draw, address, iso};
use crate::{Queries, create};

pub(crate) const QUERIES: Queries = Queries {
    report: "\
SELECT country, sum(auctions) AS auctions, sum(impressions) AS impressions, sum(clicks) AS clicks,
       round(sum(revenue_micros) / 1e6, 2) AS revenue
FROM publisher_hourly GROUP BY 1 ORDER BY revenue DESC LIMIT 8",
    live: "SELECT hour, sum(auctions) AS auctions, sum(clicks) AS clicks \
           FROM publisher_hourly_live GROUP BY 1 ORDER BY 1 DESC LIMIT 4",
};

const COUNTRIES: [&str; 12] =
    ["US", "GB", "DE", "FR", "CA", "BR", "IN", "JP", "ID", "AU", "ES", "MX"];
const PUBLISHERS: u64 = 2000;

pub(crate) fn in_order(data: &Path, draw: &mut Draw) -> io::Result<String> {
    generate(data, draw, false)
}

/// Each auction has its keys in an order of its own.
pub(crate) fn shuffled(data: &Path, draw: &mut Draw) -> io::Result<String> {
    generate(data, draw, true)
}

fn generate(data: &Path, draw: &mut Draw, shuffles: bool) -> io::Result<String> {
    let mut publishers = create(data, "publishers.csv")?;
    writeln!(publishers, "publisher_id,name,tier")?;
    for id in 0..PUBLISHERS {
        writeln!(
            publishers,
            "{id},Publisher {id},{}",
            draw.one_of(&["standard", "premium", "exclusive"])
        )?;
    }
    let mut auctions = create(data, "auctions.jsonl")?;
    let mut impressions = create(data, "impressions.jsonl")?;
    let mut clicks = create(data, "clicks.jsonl")?;
    for row in 0..draw.traffic.rows {
        let (at, id) = (draw.moment(row), format!("{:032x}", draw.random.random::<u128>()));
        let mut fields = auction(draw, at, &id);
        if shuffles {
            fields.shuffle(&mut draw.random);
        }
        writeln!(auctions, "{{{}}}", fields.join(","))?;
        if !draw.chance(30) {
            continue;
        }
        let shown = at + draw.skewed(600_000) as i64;
        let (revenue, viewable, creative) =
            (1 + draw.below(20_000), draw.chance(70), draw.skewed(30_000));
        let details = format_args!(
            r#""revenue_micros":{revenue},"viewable":{viewable},"creative_id":{creative}"#
        );
        writeln!(impressions, r#"{{"ts":"{}","auction_id":"{id}",{details}}}"#, iso(shown))?;
        if draw.chance(3) {
            let (clicked, x, y) =
                (iso(shown + draw.skewed(1_200_000) as i64), draw.below(1200), draw.below(800));
            writeln!(clicks, r#"{{"ts":"{clicked}","auction_id":"{id}","x":{x},"y":{y}}}"#)?;
        }
    }
    [publishers, auctions, impressions, clicks].iter_mut().try_for_each(Write::flush)?;
    Ok(include_str!("../projects/adtech.sql").into())
}

fn auction(draw: &mut Draw, at: i64, id: &str) -> [String; 20] {
    let (publisher, user) = (draw.skewed(PUBLISHERS), draw.skewed(3_000_000));
    let region = if draw.chance(90) { format!(r#""R{}""#, draw.below(60)) } else { "null".into() };
    [
        format!(r#""ts":"{}""#, iso(at)),
        format!(r#""auction_id":"{id}""#),
        format!(r#""publisher_id":{publisher}"#),
        format!(r#""placement_id":{}"#, draw.skewed(20_000)),
        format!(r#""domain":"site{publisher}.example.com""#),
        format!(r#""page":"/news/{}/story-{}""#, draw.below(40), draw.skewed(500_000)),
        format!(r#""country":"{}""#, draw.one_of(&COUNTRIES)),
        format!(r#""region":{region}"#),
        format!(r#""device":"{}""#, draw.one_of(&["mobile", "desktop", "tablet", "ctv"])),
        format!(r#""format":"{}""#, draw.one_of(&["native", "display", "video"])),
        format!(r#""user_agent":"{}""#, draw.user_agent()),
        format!(r#""ip":"{}""#, address(user)),
        format!(
            r#""user_id":"{:016x}""#,
            rand::rngs::SmallRng::seed_from_u64(user).random::<u64>()
        ),
        format!(r#""consent":{}"#, draw.chance(80)),
        format!(r#""floor_cpm":{:?}"#, draw.below(300) as f64 / 100.0),
        format!(r#""bid_count":{}"#, draw.below(12)),
        format!(r#""dsp_id":{}"#, draw.skewed(80)),
        format!(r#""advertiser_id":{}"#, draw.skewed(5000)),
        format!(r#""top_bid_cpm":{:?}"#, draw.below(200_000) as f64 / 10_000.0),
        format!(r#""latency_ms":{}"#, 20 + draw.skewed(280)),
    ]
}
