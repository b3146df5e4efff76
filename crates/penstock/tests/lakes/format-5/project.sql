CREATE TABLE feed (id INT PRIMARY KEY, at TIMESTAMP, doc TEXT) WITH (format = 'debezium', time = 'at');
CREATE TABLE copy (id INT PRIMARY KEY, n INT) WITH (source = 'db', source_table = 'copy');
CREATE MATERIALIZED VIEW daily AS SELECT date_trunc('day', at) AS day, count(*) AS n FROM feed GROUP BY 1;
