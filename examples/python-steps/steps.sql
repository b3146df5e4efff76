CREATE MATERIALIZED VIEW cleaned WITH (
    command = 'python3 steps/clean.py',
    depends = 'steps/clean.py, steps/rows.py',
    every = '1 day'
) AS SELECT ts, order_id, country, cents FROM orders;

CREATE MATERIALIZED VIEW taxed WITH (
    command = 'python3 steps/tax.py',
    depends = 'steps/tax.py, steps/rows.py',
    columns = 'ts TIMESTAMP, order_id BIGINT, country TEXT, cents BIGINT, tax_cents BIGINT',
    every = '1 day'
) AS SELECT * FROM cleaned;

CREATE MATERIALIZED VIEW scored WITH (
    command = 'python3 steps/score.py',
    depends = 'steps/score.py, steps/rows.py',
    columns = 'ts TIMESTAMP, order_id BIGINT, points BIGINT',
    every = '1 day'
) AS SELECT * FROM taxed;
