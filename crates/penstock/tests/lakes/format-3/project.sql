CREATE TABLE events (ts TIMESTAMP, n BIGINT CHECK (n < 100) WITH (renamed_from = 'count'))
WITH (time = 'ts', files = 'events.csv');

CREATE MATERIALIZED VIEW daily WITH (check = 'n > 0', rebuild_from = '2024-03-02') AS
SELECT date_trunc('day', ts) AS day, sum(n * 10) AS n FROM events GROUP BY 1;
