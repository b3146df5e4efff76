CREATE MATERIALIZED VIEW revenue_daily AS
SELECT
    CAST(ts AS DATE) AS day,
    sum(cents + shipping_cents) AS revenue
FROM orders
GROUP BY 1;

CREATE MATERIALIZED VIEW revenue_monthly AS
SELECT date_trunc('month', day) AS month, sum(revenue) AS revenue
FROM revenue_daily
GROUP BY 1;
