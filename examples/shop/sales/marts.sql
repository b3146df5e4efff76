-- By where the customer lived when they ordered. A move leaves the past alone.
CREATE MATERIALIZED VIEW sales.country_daily AS
SELECT CAST(l.created_at AS DATE) AS day, c.country,
       count(DISTINCT l.order_id) AS orders, sum(l.amount) AS revenue
FROM sales.order_lines l
JOIN shop.customers_history c
  ON c.id = l.customer_id
 AND l.created_at >= c.valid_from AND (l.created_at < c.valid_to OR c.valid_to IS NULL)
GROUP BY 1, 2;

-- By the customer's segment today. A new segment restates every day, and a new email none.
CREATE MATERIALIZED VIEW sales.segment_daily AS
SELECT CAST(l.created_at AS DATE) AS day, c.segment, sum(l.amount) AS revenue
FROM sales.order_lines l
JOIN shop.customers c ON c.id = l.customer_id
GROUP BY 1, 2;
