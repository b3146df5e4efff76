-- A content network's access log, and each host's traffic in steps of ten seconds.

CREATE TABLE access (
    time_local      TIMESTAMP NOT NULL,
    remote_addr     TEXT,
    method          TEXT,
    path            TEXT,
    protocol        TEXT,
    status          INT,
    body_bytes_sent BIGINT,
    http_referer    TEXT,
    http_user_agent TEXT,
    host            TEXT,
    request_time    DOUBLE
) WITH (
    time = 'time_local',
    files = 'data/*.log',
    format = 'nginx',
    log_format = '$remote_addr - $remote_user [$time_local] "$request" $status $body_bytes_sent "$http_referer" "$http_user_agent" $host $request_time'
);

CREATE MATERIALIZED VIEW host_traffic AS
SELECT date_bin(INTERVAL '10 seconds', time_local) AS at, host,
       count(*) AS requests, sum(body_bytes_sent) AS bytes,
       count(*) FILTER (WHERE status >= 500) AS errors, max(request_time) AS slowest
FROM access
GROUP BY 1, 2;
