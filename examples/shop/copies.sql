-- Live copies of the shop's tables. Only the columns that are declared here are copied.

CREATE TABLE shop.customers (
    id      INT PRIMARY KEY,
    email   TEXT,
    country TEXT,
    segment TEXT
) WITH (source = 'shop', source_table = 'public.customers');

CREATE TABLE shop.products (
    id       INT PRIMARY KEY,
    category TEXT,
    price    DECIMAL(10, 2)
) WITH (source = 'shop', source_table = 'public.products');

-- With a `time`, a change restates only the intervals of its own row.
CREATE TABLE shop.orders (
    id          BIGINT PRIMARY KEY,
    created_at  TIMESTAMP,
    customer_id INT,
    status      TEXT,
    note        TEXT
) WITH (source = 'shop', source_table = 'public.orders', time = 'created_at');

CREATE TABLE shop.items (
    order_id   BIGINT,
    line       INT,
    ordered_at TIMESTAMP,
    product_id INT,
    quantity   INT,
    price      DECIMAL(10, 2),
    PRIMARY KEY (order_id, line)
) WITH (source = 'shop', source_table = 'public.items', time = 'ordered_at');
