CREATE TABLE events (ts TIMESTAMP, k BIGINT, n BIGINT) WITH (time = 'ts', files = 'events.jsonl');

CREATE TABLE names (k BIGINT PRIMARY KEY, name TEXT) WITH (files = 'names.csv');

CREATE MATERIALIZED VIEW daily AS
SELECT date_trunc('day', ts) AS day, name, sum(n) AS n FROM events JOIN names USING (k) GROUP BY 1, 2;
