"""Penstock against DuckDB and ClickHouse. Run `python -m bench --help`."""
