-- By the product's category when the day was computed. A change to a product restates nothing.
CREATE MATERIALIZED VIEW supply.category_daily WITH (ignore_changes = 'shop.products') AS
SELECT CAST(l.created_at AS DATE) AS day, p.category, sum(l.quantity) AS units
FROM sales.order_lines l
JOIN shop.products p ON p.id = l.product_id
GROUP BY 1, 2;
