"""DuckDB as a peer: it writes each table and view to Snappy Parquet, without fsync."""

import re
import time
from collections.abc import Callable
from pathlib import Path

import duckdb

from bench.example import Example, Table

Connection = duckdb.DuckDBPyConnection


def connect() -> Connection:
    db = duckdb.connect()
    db.execute("SET enable_progress_bar = false")
    db.execute("SET preserve_insertion_order = false")
    db.execute("SET TimeZone = 'UTC'")
    db.execute("CREATE MACRO date_bin(width, instant) AS time_bucket(width, instant)")
    return db


def quote(text: str | Path) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def column_type(declared: str) -> str:
    """DuckDB's spelling of a type. TIMESTAMP stays zoneless, which is its faster kind."""
    innermost = re.compile(r"(ARRAY|STRUCT)<([^<>]*)>")
    while found := innermost.search(declared):
        spelled = f"{found[2]}[]" if found[1] == "ARRAY" else f"STRUCT({found[2]})"
        declared = declared.replace(found[0], spelled)
    return declared


def scan(table: Table) -> str:
    """The fastest query that we know for the table's rows."""
    if table.file.suffix == ".log":
        return _scan_log_as_csv(table)
    columns = {name: column_type(declared) for name, declared in table.columns.items()}
    arguments = f"{quote(table.file)}, columns = {columns}, auto_detect = false"
    if table.file.suffix == ".csv":
        return f"FROM read_csv({arguments}, header = true)"
    return f"FROM read_json({arguments}, format = 'newline_delimited')"


def _scan_log_as_csv(table: Table) -> str:
    fields = dict.fromkeys(["remote_addr", "dash", "remote_user"], "TEXT")
    fields |= {"clock": "TIMESTAMP", "utc_offset": "TEXT", "request": "TEXT"}
    rest = ["status", "body_bytes_sent", "http_referer", "http_user_agent", "host", "request_time"]
    fields |= {name: table.columns[name] for name in rest}
    return f"""
        SELECT {", ".join(table.columns)} FROM (
            SELECT *, utc_offset[:5]::INT AS hhmm, string_split(request, ' ') AS words,
                   clock - to_minutes(hhmm // 100 * 60 + hhmm % 100) AS time_local,
                   words[1] AS method, words[2] AS path, words[3] AS protocol
            FROM read_csv({quote(table.file)}, columns = {fields}, auto_detect = false,
                          header = false, delim = ' ', quote = '"', nullstr = '-',
                          timestampformat = '[%d/%b/%Y:%H:%M:%S'))"""


def scan_log_by_regex(table: Table) -> str:
    pattern = (
        r'^(\S+) - \S+ \[([^\]]+)\] "(\S+) (\S+) ([^"]+)" (\d+) (\S+) '
        r'"([^"]*)" "([^"]*)" (\S+) (\S+)$'
    )
    groups = ["remote_addr", "time_local", *list(table.columns)[2:]]
    values = {name: f"nullif(hit.{name}, '-')::{kind}" for name, kind in table.columns.items()}
    values["time_local"] = "strptime(hit.time_local, '%d/%b/%Y:%H:%M:%S %z')"
    return f"""
        SELECT {", ".join(f"{value} AS {name}" for name, value in values.items())} FROM (
            SELECT regexp_extract(line, {quote(pattern)}, {groups}) AS hit
            FROM read_csv({quote(table.file)}, columns = {{'line': 'TEXT'}}, auto_detect = false,
                          header = false, delim = '\t', quote = ''))"""


def store(db: Connection, folder: Path, queries: dict[str, str]) -> float:
    """Writes each query's rows under its name, and returns the seconds spent writing."""
    folder.mkdir(exist_ok=True)
    seconds = 0.0
    for name, query in queries.items():
        target = folder / f"{name}.parquet"
        target.unlink(missing_ok=True)
        start = time.perf_counter()
        db.execute(f"COPY ({query}) TO {quote(target)} (FORMAT parquet, COMPRESSION snappy)")
        seconds += time.perf_counter() - start
        db.execute(f"CREATE OR REPLACE VIEW {name} AS FROM read_parquet({quote(target)})")
    return seconds


def build(
    db: Connection, folder: Path, example: Example, reader: Callable[[Table], str] = scan
) -> float:
    loads = {name: reader(table) for name, table in example.tables.items()}
    return store(db, folder, loads | example.views)
