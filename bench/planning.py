"""What is measured of `plan`: 500 views over the tables of `adtech`, ten for each of 50 teams."""

import json
from statistics import median

from bench import check
from bench.harness import Bench
from bench.report import Result

TEAMS = 50
LIMIT_SECONDS = 1
# Every view but the first depends on the first.
TEAM = """
CREATE MATERIALIZED VIEW t{n}.events WITH (unique = 'auction_id') AS
SELECT a.ts, a.auction_id, a.publisher_id, p.tier, a.country, a.device, a.advertiser_id,
       a.user_id, a.latency_ms, i.revenue_micros, c.ts AS clicked_at
FROM auctions a
LEFT JOIN impressions i
       ON i.auction_id = a.auction_id AND i.ts BETWEEN a.ts AND a.ts + INTERVAL '15 minutes'
LEFT JOIN clicks c
       ON c.auction_id = a.auction_id AND c.ts BETWEEN a.ts AND a.ts + INTERVAL '45 minutes'
LEFT JOIN publishers p ON p.publisher_id = a.publisher_id
WHERE a.publisher_id % {teams} = {n} AND a.latency_ms < {slowest};

CREATE MATERIALIZED VIEW t{n}.hourly WITH (check = 'clicks <= auctions') AS
SELECT date_trunc('hour', ts) AS hour, tier, country, device, count(*) AS auctions,
       count(clicked_at) AS clicks, sum(revenue_micros) AS revenue, hll_sketch_agg(user_id) AS users
FROM t{n}.events GROUP BY 1, 2, 3, 4;

CREATE MATERIALIZED VIEW t{n}.spend AS
SELECT date_trunc('hour', ts) AS hour, advertiser_id, sum(revenue_micros) AS spend,
       count(*) FILTER (WHERE device = 'mobile') AS on_mobile
FROM t{n}.events WHERE revenue_micros IS NOT NULL GROUP BY 1, 2;

CREATE MATERIALIZED VIEW t{n}.slow AS
SELECT ts, auction_id, lower(country) AS country,
       CASE WHEN latency_ms > 250 THEN 'timeout' ELSE 'slow' END AS kind
FROM t{n}.events WHERE latency_ms > 100;

CREATE MATERIALIZED VIEW t{n}.daily AS
SELECT date_trunc('day', hour) AS day, country, sum(auctions) AS auctions, sum(clicks) AS clicks,
       sum(revenue) AS revenue, hll_union_agg(users) AS users
FROM t{n}.hourly GROUP BY 1, 2;

CREATE AUDIT t{n}_no_plunge ON t{n}.daily WITH (severity = 'warn') AS
SELECT a.day, a.country FROM t{n}.daily a
JOIN t{n}.daily b ON b.day = a.day - INTERVAL '1 day' AND b.country = a.country
WHERE a.auctions < b.auctions / 10;

CREATE MATERIALIZED VIEW t{n}.monthly AS
SELECT date_trunc('month', day) AS month, country, sum(revenue) AS revenue,
       hll_sketch_estimate(hll_union_agg(users)) AS users
FROM t{n}.daily GROUP BY 1, 2;

CREATE MATERIALIZED VIEW t{n}.last_week WITH (refresh = 'incremental') AS
SELECT day, country, sum(revenue) OVER w AS revenue, sum(clicks) OVER w AS clicks FROM t{n}.daily
WINDOW w AS (PARTITION BY country ORDER BY day
             RANGE BETWEEN INTERVAL '6 days' PRECEDING AND CURRENT ROW);

CREATE MATERIALIZED VIEW t{n}.month_to_date AS
SELECT day, country,
       sum(revenue) OVER (PARTITION BY country, date_trunc('month', day) ORDER BY day) AS revenue
FROM t{n}.daily;

CREATE MATERIALIZED VIEW t{n}.top_advertisers WITH (check = 'place BETWEEN 1 AND 10') AS
SELECT * FROM (
    SELECT hour, advertiser_id, spend, rank() OVER (PARTITION BY hour ORDER BY spend DESC) AS place
    FROM t{n}.spend)
WHERE place <= 10;

CREATE MATERIALIZED VIEW t{n}.health AS
WITH traffic AS (SELECT hour, sum(auctions) AS auctions FROM t{n}.hourly GROUP BY 1),
     late AS (SELECT date_trunc('hour', ts) AS hour, count(*) AS slow FROM t{n}.slow GROUP BY 1)
SELECT t.hour, t.auctions, coalesce(l.slow, 0) AS slow
FROM traffic t LEFT JOIN late l ON l.hour = t.hour;
"""
VIEWS_OF_A_TEAM = TEAM.count("CREATE MATERIALIZED VIEW")


def plan(bench: Bench) -> list[Result]:
    teams = max(round(TEAMS * bench.scale), 1)
    views = teams * VIEWS_OF_A_TEAM
    project = bench.loaded(bench.example("adtech", min(bench.rows, 100_000), days=30)).folder

    def define(team: int, slowest: int) -> None:
        (project / f"t{team}.sql").write_text(TEAM.format(n=team, teams=teams, slowest=slowest))

    def measure(case: str, *options: str) -> Result:
        runs = [bench.penstock.measure(project, "plan", *options) for _ in range(bench.runs)]
        seconds = median(usage.seconds for usage in runs)
        return Result(f"plan on {views} views, {case}", seconds, {"limit": LIMIT_SECONDS})

    def planned(*options: str) -> list[dict[str, object]]:
        found = json.loads(bench.penstock.output(project, "plan", "--format", "json", *options))
        check.equal("the number of planned views", len(found["views"]), views)
        return list(found["views"])

    def rebuilt() -> list[object]:
        return [it["name"] for it in planned() if it["action"] == "rebuild"]

    for team in range(teams):
        define(team, slowest=1000)
    bench.penstock.output(project, "run")
    results = [measure("all built"), measure("--offline", "--offline")]
    check.equal("the views to rebuild", rebuilt(), [])
    planned("--offline")
    define(0, slowest=200)
    results.append(measure("one changed"))
    check.equal("the views to rebuild", rebuilt(), ["t0.events"])
    reached = sum(bool(it["input_bytes"]) for it in planned() if str(it["name"]).startswith("t0."))
    check.equal("the number of views that the change reaches", reached, VIEWS_OF_A_TEAM)
    return results
