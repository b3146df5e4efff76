-- rates.json stands for a service outside the project. It is not in `depends`, so Penstock cannot
-- know when it changes: that is what a backfill is for.
CREATE MATERIALIZED VIEW dollars_daily WITH (
    command = 'python3 convert.py',
    depends = 'convert.py',
    columns = 'day DATE, orders BIGINT, usd_cents BIGINT'
) AS SELECT CAST(ts AS DATE) AS day, count(*) AS orders, sum(cents) AS cents FROM orders GROUP BY 1;

CREATE MATERIALIZED VIEW dollars_monthly AS
SELECT date_trunc('month', day) AS month, sum(orders) AS orders, sum(usd_cents) AS usd_cents
FROM dollars_daily
GROUP BY 1;
