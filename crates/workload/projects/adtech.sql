-- An ad exchange: auctions, the impressions and clicks that follow them, and three reports.

CREATE TABLE auctions (
    ts            TIMESTAMP NOT NULL,
    auction_id    TEXT NOT NULL COMMENT 'Joins impressions and clicks',
    publisher_id  BIGINT,
    placement_id  BIGINT,
    domain        TEXT,
    page          TEXT,
    country       TEXT,
    region        TEXT,
    device        TEXT,
    format        TEXT,
    user_agent    TEXT,
    ip            TEXT,
    user_id       TEXT,
    consent       BOOLEAN,
    floor_cpm     DOUBLE CHECK (floor_cpm >= 0),
    bid_count     BIGINT,
    dsp_id        BIGINT,
    advertiser_id BIGINT,
    top_bid_cpm   DOUBLE,
    latency_ms    BIGINT
) WITH (time = 'ts', files = 'data/auctions*.jsonl');

CREATE TABLE impressions (
    ts             TIMESTAMP NOT NULL,
    auction_id     TEXT NOT NULL,
    revenue_micros BIGINT,
    viewable       BOOLEAN,
    creative_id    BIGINT
) WITH (time = 'ts', files = 'data/impressions*.jsonl');

CREATE TABLE clicks (
    ts         TIMESTAMP NOT NULL,
    auction_id TEXT NOT NULL,
    x          BIGINT,
    y          BIGINT
) WITH (time = 'ts', files = 'data/clicks*.jsonl');

CREATE TABLE publishers (
    publisher_id BIGINT PRIMARY KEY,
    name         TEXT,
    tier         TEXT
) WITH (files = 'data/publishers.csv');

-- The time bounds in these joins are all that Penstock needs to repair one hour after a late click.
CREATE MATERIALIZED VIEW ad_events AS
SELECT a.ts, a.auction_id, a.publisher_id, p.tier, a.placement_id, a.country, a.device,
       a.format, a.dsp_id, a.advertiser_id, a.user_id, a.bid_count, a.latency_ms,
       i.revenue_micros, i.viewable, c.ts AS clicked_at
FROM auctions a
LEFT JOIN impressions i
       ON i.auction_id = a.auction_id AND i.ts BETWEEN a.ts AND a.ts + INTERVAL '15 minutes'
LEFT JOIN clicks c
       ON c.auction_id = a.auction_id AND c.ts BETWEEN a.ts AND a.ts + INTERVAL '45 minutes'
LEFT JOIN publishers p ON p.publisher_id = a.publisher_id;

CREATE MATERIALIZED VIEW publisher_hourly AS
SELECT date_trunc('hour', ts) AS hour, publisher_id, tier, country, device,
       count(*) AS auctions, count(revenue_micros) AS impressions, count(clicked_at) AS clicks,
       sum(revenue_micros) AS revenue_micros, sum(bid_count) AS bids, max(latency_ms) AS slowest_ms
FROM ad_events
GROUP BY 1, 2, 3, 4, 5;

CREATE MATERIALIZED VIEW advertiser_hourly AS
SELECT date_trunc('hour', ts) AS hour, advertiser_id, format,
       count(*) AS impressions, count(clicked_at) AS clicks, sum(revenue_micros) AS spend_micros
FROM ad_events
WHERE revenue_micros IS NOT NULL
GROUP BY 1, 2, 3;

CREATE MATERIALIZED VIEW country_daily AS
SELECT date_trunc('day', hour) AS day, country, tier,
       sum(auctions) AS auctions, sum(impressions) AS impressions, sum(clicks) AS clicks,
       sum(revenue_micros) AS revenue_micros
FROM publisher_hourly
GROUP BY 1, 2, 3;
