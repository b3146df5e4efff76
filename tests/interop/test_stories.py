"""Each story under examples/ leaves a lake that equals DuckDB's result over the story's input."""

import json
import os
import subprocess
from collections import Counter
from itertools import groupby
from pathlib import Path

import duckdb
import pytest
from deltalake import DeltaTable
from readers import assert_same_rows, by_duckdb

EXAMPLES = Path(__file__).parents[2] / "examples"
COLUMNS = {
    "ts": "TIMESTAMPTZ",
    "order_id": "BIGINT",
    "country": "TEXT",
    "cents": "BIGINT",
    "shipping_cents": "BIGINT",
    "coupon": "TEXT",
}


class Story:
    """A story that has been played. In queries, `orders` holds its input files."""

    def __init__(self, project, name):
        self.project = project
        # `timeout` ends the story with a signal that lets it stop its server.
        done = subprocess.run(
            ["timeout", "300", EXAMPLES / name / "story.sh", project.folder],
            env=os.environ | {"PENSTOCK": str(project.program)},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == 0, done.stdout
        self.output = done.stdout
        self.db = duckdb.connect()
        self.db.execute("SET TimeZone = 'UTC'")
        self.read("orders", "data/*.jsonl")

    def read(self, name, pattern):
        scan = f"read_json(?, format = 'newline_delimited', columns = {COLUMNS})"
        path = str(self.project.folder / pattern)
        self.db.execute(f"CREATE TABLE {name} AS SELECT *, ts::DATE AS day FROM {scan}", [path])

    def text(self, name):
        return (self.project.folder / name).read_text()

    def value(self, query):
        return self.db.execute(query).fetchone()[0]

    def assert_holds(self, name, query, where=None):
        expected = self.db.sql(query).to_arrow_table()
        assert expected.num_rows > 0
        assert_same_rows(by_duckdb(self.project.table(name), where), expected, name)

    def totals_ever_published(self, name, column):
        """The column's sum in each version of the Delta table, without repeats."""
        path = self.project.table(name)
        versions = (DeltaTable(path, version=n) for n in range(DeltaTable(path).version() + 1))
        columns = (it.to_pyarrow_table()[column].to_pylist() for it in versions)
        return [total for total, _ in groupby(sum(it) for it in columns if it)]


@pytest.fixture
def play(project):
    return lambda name: Story(project, name)


def test_backfill_resumes_after_a_kill_under_live_ingest(play):
    story = play("backfill")
    # The day of the live orders may close while the story plays.
    daily = "SELECT day, count(*) AS orders, sum(cents) * 109 // 100 AS usd_cents FROM orders"
    story.db.execute(f"CREATE TABLE daily AS {daily} GROUP BY 1")
    story.assert_holds("dollars_daily", "FROM daily", "day < '2024-04-01'")
    monthly = "SELECT sum(orders) AS orders, sum(usd_cents) AS usd_cents FROM daily"
    story.assert_holds("dollars_monthly", monthly, "month < '2024-04-01'")
    assert str(story.value("SELECT sum(usd_cents) FROM daily")) in story.output

    halfway = f"read_csv('{story.project.folder / 'halfway.csv'}')"
    same = f"SELECT day::TEXT FROM daily JOIN {halfway} USING (day, usd_cents)"
    done = [day for (day,) in story.db.execute(same).fetchall()]
    assert 10 <= len(done) < 30
    calls = Counter(story.text("calls.log").split())
    assert [calls[day] for day in done] == [1] * len(done)

    story.read("live", "acknowledged.log")
    everything = "SELECT ts, order_id, cents FROM (FROM orders UNION ALL FROM live)"
    story.assert_holds("orders", everything)
    restart = json.loads(story.text("second_server.log").splitlines()[0])["timestamp"]
    assert story.value(f"SELECT min(ts) < '{restart}' AND max(ts) > '{restart}' FROM live")


def test_a_metric_is_redefined_from_a_date_on(play):
    story = play("redefined-metric")
    story.read("on_time", "data/march.jsonl")
    story.db.execute("""
        CREATE TABLE daily AS
        SELECT day, sum(cents + shipping_cents) AS revenue, NULL AS shipping
        FROM on_time WHERE day < '2024-03-16' GROUP BY 1
        UNION ALL
        SELECT day, sum(cents), sum(shipping_cents)
        FROM orders WHERE day >= '2024-03-16' GROUP BY 1""")
    story.assert_holds("revenue_daily", "FROM daily")
    story.assert_holds("revenue_monthly", "SELECT sum(revenue) AS revenue FROM daily")
    story.assert_holds("orders", "SELECT ts, order_id, cents FROM orders")


def test_one_bad_deploy_is_stopped_and_another_is_rolled_back(play):
    story = play("rollback")
    daily = "SELECT day, country, count(*) AS orders, sum(cents) AS revenue FROM orders"
    story.assert_holds("revenue_daily", f"{daily} GROUP BY 1, 2")

    week = "FROM orders WHERE day < '2024-03-08'"
    right = story.value(f"SELECT sum(cents) {week}")
    wrong = story.value(f"SELECT sum(cents + shipping_cents) {week}")
    caught_up = story.value("SELECT sum(cents) FROM orders")
    for view in ("revenue_daily", "revenue_monthly"):
        assert story.totals_ever_published(view, "revenue") == [right, wrong, right, caught_up]

    counted = story.value("SELECT count_if(shipping_cents > 0) FROM orders WHERE day(ts) = 1")
    assert f'{{"day":"2024-03-01","placed":100,"counted":{counted}}}' in story.output


def test_a_new_field_is_adopted_after_the_fact(play):
    story = play("new-field")
    story.assert_holds("orders", "SELECT * EXCLUDE (day), NULL::TEXT AS _extra FROM orders")
    sales = "SELECT day, count(*) AS orders, sum(cents) AS cents FROM orders GROUP BY 1"
    story.assert_holds("sales_daily", sales)
    coupons = "SELECT day, coupon, count(*) AS orders FROM orders WHERE coupon IS NOT NULL"
    story.assert_holds("coupons_daily", f"{coupons} GROUP BY 1, 2")

    drifted = story.value("SELECT count(coupon) FROM orders WHERE cents > 0")
    assert f"coupon ({drifted} rows)" in story.output
    assert story.value("SELECT count(*) FROM orders WHERE cents = 0") > 0
    assert story.project.jsonl("SELECT * FROM orders_rejected") == []

    versions = "SELECT version FROM system.schema_versions WHERE column_name = 'coupon'"
    assert story.project.jsonl(versions) == [{"version": 2}]
    assert list(json.loads(story.text("orders.schema.json"))["properties"]) == list(COLUMNS)


def test_a_corrected_batch_goes_through_three_python_steps(play):
    story = play("python-steps")
    tax = "cents * CASE country WHEN 'DE' THEN 19 WHEN 'FR' THEN 20 ELSE 21 END // 100"
    story.assert_holds("cleaned", "SELECT ts, order_id, country, cents FROM orders")
    story.assert_holds("taxed", f"SELECT ts, order_id, {tax} AS tax_cents FROM orders")
    points = f"(cents + {tax}) // 100"
    story.assert_holds("scored", f"SELECT ts, order_id, {points} AS points FROM orders")

    # The step that crashed published nothing between the last two.
    stages = ["cents * if(day(ts) = 3, 10, 1) // 100", "cents // 100", points]
    totals = [story.value(f"SELECT sum({it}) FROM orders") for it in stages]
    assert story.totals_ever_published("scored", "points") == totals

    assert story.text("first_run.log") == "cleaned 500\ntaxed 500\nscored 500\n"
    assert story.text("corrected_batch.log") == "cleaned 100\ntaxed 100\nscored 100\n"
    assert story.text("fixed_step.log") == "scored 500\n"
    assert story.text("crash.log").endswith("KeyError: 'tax'\n")
