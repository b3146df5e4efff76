CREATE TABLE events (ts TIMESTAMP, n BIGINT)
WITH (time = 'ts', files = 'events.jsonl', retention = '1500 days');

CREATE MATERIALIZED VIEW daily AS
SELECT date_trunc('day', ts) AS day, sum(n) AS n FROM events GROUP BY 1;
