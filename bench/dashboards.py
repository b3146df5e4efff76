"""The queries of an ad exchange's dashboards, all written against `ad_events`."""

# A rollup of the `adtech` example has what each of these needs.
COVERED = {
    "revenue by country": """
        SELECT country, count(*) AS auctions, count(revenue_micros) AS impressions,
               sum(revenue_micros)::DOUBLE / 1e6 AS revenue
        FROM ad_events GROUP BY 1 ORDER BY revenue DESC, country""",
    "daily fill rate by tier": """
        SELECT date_trunc('day', ts) AS day, tier,
               count(revenue_micros)::DOUBLE / count(*) AS fill_rate
        FROM ad_events GROUP BY 1, 2 ORDER BY 1, 2""",
    "hourly traffic": """
        SELECT date_trunc('hour', ts) AS hour, count(*) AS auctions, count(clicked_at) AS clicks,
               sum(revenue_micros) AS revenue_micros
        FROM ad_events WHERE ts >= '2026-03-01 00:00:00' AND ts < '2026-03-02 00:00:00'
        GROUP BY 1 ORDER BY 1""",
    "top mobile publishers": """
        SELECT publisher_id, sum(revenue_micros) AS revenue_micros, max(latency_ms) AS slowest_ms
        FROM ad_events WHERE device = 'mobile' AND country IN ('US', 'GB', 'CA')
        GROUP BY 1 ORDER BY 2 DESC NULLS LAST, 1 LIMIT 20""",
    "one publisher's hours": """
        SELECT date_trunc('hour', ts) AS hour, device, count(*) AS auctions,
               sum(bid_count)::DOUBLE / count(*) AS bids_per_auction
        FROM ad_events WHERE publisher_id = 7 GROUP BY 1, 2 ORDER BY 1, 2""",
    "top advertisers": """
        SELECT advertiser_id, sum(revenue_micros) AS spend_micros,
               count(clicked_at)::DOUBLE / count(*) AS click_rate
        FROM ad_events WHERE revenue_micros IS NOT NULL
        GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT 20""",
}
NOT_COVERED = {
    "users by device": """
        SELECT device, count(DISTINCT user_id) AS users FROM ad_events GROUP BY 1 ORDER BY 1""",
    "latency by bidder": """
        SELECT dsp_id, count(*) AS auctions, avg(latency_ms) AS mean_ms,
               count(*) FILTER (WHERE latency_ms > 200) AS slow
        FROM ad_events GROUP BY 1 ORDER BY 1""",
    "an evening's viewability": """
        SELECT date_bin(INTERVAL '15 minutes', ts) AS quarter, format,
               count(*) FILTER (WHERE viewable)::DOUBLE / count(*) AS viewability
        FROM ad_events
        WHERE ts >= '2026-03-01 17:00:00' AND ts < '2026-03-01 23:00:00' AND viewable IS NOT NULL
        GROUP BY 1, 2 ORDER BY 1, 2""",
    "top video placements": """
        SELECT placement_id, count(*) AS auctions, sum(revenue_micros) AS revenue_micros
        FROM ad_events WHERE format = 'video'
        GROUP BY 1 ORDER BY 3 DESC NULLS LAST, 1 LIMIT 20""",
}
