CREATE MATERIALIZED VIEW sales_daily AS
SELECT CAST(ts AS DATE) AS day, count(*) AS orders, sum(cents) AS cents
FROM orders
GROUP BY 1;
