-- The centre of the star. Its dimensions are shop.customers, their history, and shop.products.
-- Without the join on time, a change to any item would restate every day.
CREATE MATERIALIZED VIEW sales.order_lines WITH (every = '1 day', refresh = 'incremental') AS
SELECT o.created_at, o.id AS order_id, i.line, o.customer_id, i.product_id, i.quantity,
       i.quantity * i.price AS amount
FROM shop.orders o
JOIN shop.items i ON i.order_id = o.id AND i.ordered_at = o.created_at
WHERE o.status <> 'cancelled';
