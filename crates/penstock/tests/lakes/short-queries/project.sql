CREATE MATERIALIZED VIEW asked AS
SELECT date_trunc('hour', started_at) AS hour, count(*) AS n FROM system.queries GROUP BY 1;
