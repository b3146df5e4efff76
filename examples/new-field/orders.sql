CREATE TABLE orders (
    ts             TIMESTAMP NOT NULL,
    order_id       BIGINT NOT NULL,
    country        TEXT,
    cents          BIGINT CHECK (cents > 0),
    shipping_cents BIGINT
) WITH (time = 'ts', files = 'data/*.jsonl');
