use std::io::{self, Write};
use std::path::Path;

use crate::draw::{Draw, address, time};
use crate::{Queries, create};

pub(crate) const QUERIES: Queries = Queries {
    report: "\
SELECT host, sum(requests) AS requests, sum(bytes) AS bytes, sum(errors) AS errors
FROM host_traffic GROUP BY 1 ORDER BY requests DESC, host LIMIT 8",
    live: "SELECT at, sum(requests) AS requests \
           FROM host_traffic_live GROUP BY 1 ORDER BY 1 DESC LIMIT 4",
};

pub(crate) fn generate(data: &Path, draw: &mut Draw) -> io::Result<String> {
    let mut log = create(data, "access.log")?;
    for row in 0..draw.traffic.rows {
        writeln!(
            log,
            r#"{} - - [{}] "{} /assets/{}.jpg HTTP/1.1" {} {} "-" "{}" cdn{}.example.net {:.3}"#,
            address(draw.skewed(3_000_000)),
            time(draw.moment(row)).format("%d/%b/%Y:%H:%M:%S +0000"),
            draw.one_of(&["GET", "GET", "GET", "GET", "GET", "HEAD", "POST"]),
            draw.skewed(1_000_000),
            draw.one_of(&[200, 200, 200, 200, 200, 200, 206, 304, 404, 502]),
            draw.skewed(2_000_000),
            draw.user_agent(),
            draw.skewed(100_000),
            draw.skewed(3000) as f64 / 1000.0,
        )?;
    }
    log.flush()?;
    Ok(include_str!("../projects/cdn.sql").into())
}
