"""Outside readers see what `penstock sql` sees, in every table, after changes to the past."""

from datetime import UTC, datetime

import pyarrow as pa
import pytest
from deltalake import DeltaTable
from project import json_lines
from readers import READERS, Filter, assert_same_rows

HIDDEN = {"_ingested_at", "_source", "_extra", "_raw", "_load", "_raw_bytes", "_header"}
HIDDEN |= {"_sequence", "_changed_at"}
NOTES = """
CREATE TABLE ops.notes (ts TIMESTAMP NOT NULL, n BIGINT) WITH (time = 'ts', keep_raw = true);
CREATE MATERIALIZED VIEW ops.daily AS
SELECT date_trunc('day', ts) AS day, sum(n) AS n FROM ops.notes GROUP BY 1;
CREATE MATERIALIZED VIEW ops.total AS SELECT sum(n) AS n FROM ops.notes;
"""
NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)


def notes(*days):
    return json_lines({"ts": f"2026-03-0{day}T00:00:00Z", "n": day, "by": "x"} for day in days)


@pytest.fixture(scope="module")
def lake(new_project):
    project = new_project()
    project.demo("adtech", 3000)
    project.write("notes.sql", NOTES)
    project.write("kept.jsonl", notes(1, 2))
    project.write("swapped.jsonl", notes(2, 3) + "not JSON\n")
    project.penstock("load", "ops.notes", "kept.jsonl", "swapped.jsonl")
    project.penstock("run")

    (auction,) = project.jsonl(
        "SELECT ts, auction_id FROM ad_events WHERE clicked_at IS NULL ORDER BY 2 LIMIT 1"
    )
    project.append("data/clicks.jsonl", json_lines([auction, auction | {"x": 2.6}]))
    with (project.folder / "data/auctions.jsonl").open("ab") as file:
        file.write(b'{"auction_id":"\xff"}\n')
    project.append("data/publishers.csv", "0,Renamed,basic\n900000,New,basic\nx,Bad,basic\n")
    project.write("swapped.jsonl", notes(4, 5) + "still not JSON\n")
    project.penstock("load", "--replace", "ops.notes", "swapped.jsonl")
    project.penstock("run")
    return project


@pytest.fixture(scope="module")
def answers(lake):
    folders = [log.parent for log in lake.folder.glob("lake/*/*/_delta_log")]
    return {it: lake.sql(f"SELECT * FROM {it.parent.name}.{it.name}") for it in folders}


@pytest.mark.parametrize("reader", READERS)
def test_every_table_and_view(answers, reader):
    filled = {folder.name for folder, rows in answers.items() if rows.num_rows}
    assert filled >= {"publishers_changes", "auctions_rejected", "country_daily", "total"}
    for folder, expected in answers.items():
        found = READERS[reader](folder)
        assert set(found.column_names) - HIDDEN == set(expected.column_names), folder.name
        assert_same_rows(found, expected, folder.name)


@pytest.mark.parametrize(
    ("name", "where"),
    [
        ("ad_events", Filter("ts", ">=", NOON)),
        ("ad_events", Filter("clicked_at", "IS NOT NULL")),
        ("auctions", Filter("auction_id", ">", "f")),
        ("clicks", Filter("x", "IS NULL")),
        ("clicks_rejected", Filter("line", ">", 1)),
        ("publisher_hourly", Filter("hour", "=", NOON)),
        ("publishers", Filter("name", "=", "Renamed")),
        ("publishers_changes", Filter("publisher_id", "=", 0)),
    ],
    ids=str,
)
def test_filters(lake, name, where):
    expected = lake.sql(f"SELECT * FROM {name} WHERE {where}")
    assert expected.num_rows > 0
    for reader, read in READERS.items():
        assert_same_rows(read(lake.table(name), where), expected, reader)


@pytest.mark.parametrize("reader", READERS)
def test_a_replaced_file_leaves_only_its_new_rows(lake, reader):
    for name, values in {"notes": [1, 2, 4, 5], "daily": [1, 2, 4, 5], "total": [12]}.items():
        assert_same_rows(READERS[reader](lake.table(name, "ops")), pa.table({"n": values}), name)


@pytest.mark.parametrize("reader", READERS)
def test_hidden_columns(lake, reader):
    expected = lake.sql("SELECT n, _ingested_at, _source, _extra, _raw FROM ops.notes")
    assert set(expected["_extra"].to_pylist()) == {'{"by":"x"}'}
    assert_same_rows(READERS[reader](lake.table("notes", "ops")), expected)
    rejected = READERS[reader](lake.table("auctions_rejected"))
    assert rejected["_raw_bytes"].to_pylist() == [b'{"auction_id":"\xff"}']


def test_column_comments_reach_the_delta_schema(lake):
    fields = DeltaTable(lake.table("auctions")).schema().fields
    comments = {it.name: it.metadata["comment"] for it in fields if "comment" in it.metadata}
    assert comments["auction_id"] == "Joins impressions and clicks"
    assert "country" not in comments
