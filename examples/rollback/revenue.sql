CREATE MATERIALIZED VIEW revenue_daily WITH (unique = 'country', check = 'revenue > 0') AS
SELECT CAST(ts AS DATE) AS day, country, count(*) AS orders, sum(cents) AS revenue
FROM orders
GROUP BY 1, 2;

CREATE MATERIALIZED VIEW revenue_monthly AS
SELECT date_trunc('month', day) AS month, sum(orders) AS orders, sum(revenue) AS revenue
FROM revenue_daily
GROUP BY 1;

-- Returns the days on which the view has lost or doubled an order.
CREATE AUDIT counts_every_order ON revenue_daily AS
WITH placed AS (SELECT CAST(ts AS DATE) AS day, count(*) AS placed FROM orders GROUP BY 1),
     counted AS (SELECT day, sum(orders) AS counted FROM revenue_daily GROUP BY 1)
SELECT placed.day, placed, counted
FROM placed LEFT JOIN counted ON counted.day = placed.day
WHERE counted IS DISTINCT FROM placed;
