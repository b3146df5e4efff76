"""`POST /v1/report`, against the same reports worked out in Python."""

import csv
import json
import random
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from project import json_lines

ZONE = "Europe/Berlin"
SQL = """
CREATE TABLE ads (
    ts TIMESTAMP, country TEXT, site TEXT, bid BIGINT, clicked BOOLEAN, "Odd name" BIGINT
) WITH (time = 'ts');
CREATE MATERIALIZED VIEW hourly AS
SELECT date_trunc('hour', ts) AS hour, country, count(*) AS shown, sum(bid) AS bids
FROM ads GROUP BY 1, 2;
CREATE VIEW plain AS SELECT * FROM ads;
CREATE MEASURE ctr ON ads COMMENT 'Clicks for each bid'
AS count(*) FILTER (WHERE clicked)::DOUBLE / nullif(count(bid), 0);
CREATE MEASURE mean_bid ON hourly AS sum(bids)::DOUBLE / sum(shown);
"""
SITES = ["a.test", "b.test", "50%_off", "it's", "=1+1", None]


def make_rows():
    """Twelve weeks around the start of summer time, and the same weeks a year before."""
    draw = random.Random(7)
    starts = [datetime(year, 2, 1, tzinfo=UTC) for year in (2025, 2026, 2026, 2026)]
    times = [
        draw.choice(starts) + timedelta(seconds=draw.randrange(84 * 86400)) for _ in range(900)
    ]
    return [
        {
            "ts": ts,
            "country": draw.choices(["DE", "FR", "US", None, "JP"], [16, 8, 4, 6, 1])[0],
            "site": draw.choice(SITES),
            "bid": draw.choice([None, *range(0, 1000, 50)]),
            "clicked": draw.random() < 0.3,
        }
        for ts in [*times, None, None]
    ]


ROWS = make_rows()


def known(rows, column):
    return [row[column] for row in rows if row[column] is not None]


def ratio(a, b):
    return a / b if b else None


MEASURES = {
    "count": len,
    "ctr": lambda rows: ratio(sum(known(rows, "clicked")), len(known(rows, "bid"))),
    "sum(bid)": lambda rows: sum(bids) if (bids := known(rows, "bid")) else None,
    "avg(bid)": lambda rows: ratio(sum(known(rows, "bid")), len(known(rows, "bid"))),
    "min(bid)": lambda rows: min(known(rows, "bid"), default=None),
    "max(site)": lambda rows: max(known(rows, "site"), default=None),
    "count(bid)": lambda rows: len(known(rows, "bid")),
    "count_distinct(site)": lambda rows: len(set(known(rows, "site"))),
}


def instant(text, zone=ZONE):
    return datetime.fromisoformat(text).replace(tzinfo=ZoneInfo(zone)).astimezone(UTC)


def between(start, end, zone=ZONE):
    start, end = instant(start, zone), instant(end, zone)
    return [row for row in ROWS if row["ts"] and start <= row["ts"] < end]


def bucket(ts, grain, zone=ZONE):
    minute = ts.astimezone(ZoneInfo(zone)).replace(second=0)
    day = minute.replace(hour=0, minute=0)
    return {
        "minute": minute,
        "hour": minute.replace(minute=0),
        "day": day,
        "week": day - timedelta(days=day.weekday()),
        "month": day.replace(day=1),
        "quarter": day.replace(day=1, month=(day.month - 1) // 3 * 3 + 1),
        "year": day.replace(day=1, month=1),
    }[grain].astimezone(UTC)


def grouped(rows, key, *measures):
    """In the default order: by key, with NULL last."""
    groups = defaultdict(list)
    for row in rows:
        groups[key(row)].append(row)
    keys = sorted(groups, key=lambda key: [(it is None, it) for it in key])
    return [[*key, *(MEASURES[it](groups[key]) for it in measures)] for key in keys]


def by(*columns):
    return lambda row: tuple(row[it] for it in columns)


@pytest.fixture(scope="module")
def server(new_project, serve_for_module):
    project = new_project()
    project.define(SQL, timezone=ZONE)
    project.write("ads.jsonl", json_lines(ROWS))
    project.penstock("load", "ads", "ads.jsonl")
    project.penstock("run")
    return serve_for_module(project)


def post(server, fields, headers=None):
    return server.request("POST", "/v1/report", json.dumps({"relation": "ads"} | fields), headers)


def report(server, *measures, span=(), **fields):
    span = dict(zip(("from", "to"), span, strict=False))
    reply = post(server, {"measures": measures} | span | fields)
    assert reply.status == 200, reply.body
    rows = reply.json()["rows"]
    if "grain" in fields:
        return [[time and datetime.fromisoformat(time), *rest] for time, *rest in rows]
    return rows


@pytest.mark.parametrize("dimensions", [[], ["country"], ["site", "clicked"]], ids=str)
def test_measures_by_dimensions(server, dimensions):
    expected = grouped(ROWS, by(*dimensions), *MEASURES)
    assert report(server, *MEASURES, dimensions=dimensions) == expected


def test_the_columns_are_named_and_typed(server):
    fields = {"dimensions": ["Odd name"], "measures": ["ctr", "count", "sum(bid)"], "grain": "day"}
    reply = post(server, fields | {"from": "2026-03-01", "to": "2026-03-08", "compare": "previous"})
    columns = {it["name"]: it["type"] for it in reply.json()["columns"]}
    measures = {"ctr": "DOUBLE", "count": "BIGINT", "sum_bid": "BIGINT"}
    previous = {f"{name}_previous": kind for name, kind in measures.items()}
    assert columns == {"time": "TIMESTAMP", "Odd name": "BIGINT"} | measures | previous
    assert list(columns)[:3] == ["time", "Odd name", "ctr"]
    assert reply.json()["complete_through"] == reply.headers["Penstock-Complete-Through"]


FILTERS = [
    ("country", "=", "DE", lambda it: it == "DE"),
    ("country", "!=", "DE", lambda it: it != "DE"),
    ("country", "in", ["DE", "FR"], lambda it: it in ("DE", "FR")),
    ("country", "in", ["DE", None], lambda it: it in ("DE", None)),
    ("country", "in", [], lambda it: False),
    ("country", "not_in", ["DE", "FR"], lambda it: it not in ("DE", "FR")),
    ("country", "not_in", ["DE", None], lambda it: it not in ("DE", None)),
    ("country", "not_in", [], lambda it: True),
    ("country", "is_null", None, lambda it: it is None),
    ("country", "is_not_null", None, lambda it: it is not None),
    ("bid", "<", 500, lambda it: it is not None and it < 500),
    ("bid", "<=", 500, lambda it: it is not None and it <= 500),
    ("bid", ">", 499.5, lambda it: it is not None and it > 499.5),
    ("bid", ">=", 500, lambda it: it is not None and it >= 500),
    ("clicked", "=", True, lambda it: it),
    ("site", "contains", "%", lambda it: it == "50%_off"),
    ("site", "contains", ".t", lambda it: it in ("a.test", "b.test")),
    ("site", "starts_with", "_", lambda it: False),
    ("site", "starts_with", "it'", lambda it: it == "it's"),
    ("site", "=", "' OR ''='", lambda it: False),
    ("ts", ">=", "2026-03-15", lambda it: it and it >= instant("2026-03-15")),
]


@pytest.mark.parametrize(("column", "op", "value", "keeps"), FILTERS)
def test_filters(server, column, op, value, keeps):
    wanted = {"column": column, "op": op} | ({} if value is None else {"value": value})
    filters = [wanted, {"column": "site", "op": "!=", "value": "=1+1"}]
    count = sum(1 for row in ROWS if keeps(row[column]) and row["site"] != "=1+1")
    assert report(server, "count", filters=filters) == [[count]]


@pytest.mark.parametrize("zone", [None, "UTC", "Asia/Kolkata", "America/St_Johns"])
@pytest.mark.parametrize("grain", ["minute", "hour", "day", "week", "month", "quarter", "year"])
def test_grains_and_zones(server, grain, zone):
    span, fields = ("2026-03-04 10:20", "2026-04-09"), {"zone": zone} if zone else {}
    rows, measures = between(*span, zone or ZONE), ("count", "sum(bid)")
    expected = grouped(rows, lambda it: (bucket(it["ts"], grain, zone or ZONE),), *measures)
    assert report(server, *measures, span=span, grain=grain, **fields) == expected


def test_a_range_takes_its_start_and_leaves_out_its_end(server):
    first, second = (it.isoformat() for it in sorted(known(ROWS, "ts"))[:2])
    assert report(server, "count", span=(first, second), zone="Asia/Tokyo") == [[1]]
    assert report(server, "count", span=(second,)) == [[len(known(ROWS, "ts")) - 1]]
    assert report(server, "count", to=second, relation="plain", time="ts") == [[1]]
    assert report(server, "count", "ctr", to=first) == [[0, None]]
    assert report(server, "count", grain="year")[-1] == [None, 2]


def test_sort_and_limit(server):
    rows = grouped(ROWS, by("country", "site"), "ctr")
    rows.sort(key=lambda row: (row[2] is None, -(row[2] or 0)))
    fields = {"dimensions": ["country", "site"], "sort": ["-ctr", "country", "site"]}
    assert report(server, "ctr", **fields) == rows
    assert report(server, "ctr", **fields, limit=4) == rows[:4]
    countries = report(server, dimensions=["country"], sort=["-country"])
    assert countries == [["US"], ["JP"], ["FR"], ["DE"], [None]]


def test_top_is_chosen_over_the_whole_range(server):
    ranked = sorted(grouped(ROWS, by("country"), "count"), key=lambda row: -row[1])
    assert [country for country, _ in ranked[:3]] == ["DE", "FR", None]
    assert report(server, "count", dimensions=["country"], top=3) == ranked[:3]
    assert report(server, "count", dimensions=["country"], top=1, sort=["count"]) == ranked[-1:]

    span = ("2026-02-01", "2026-05-01")
    rows = [row for row in between(*span) if row["country"] in ("DE", "FR", None)]
    series = grouped(rows, lambda it: (bucket(it["ts"], "week"), it["country"]), "count")
    found = report(server, "count", dimensions=["country"], top=3, grain="week", span=span)
    assert [(row[0], row[2]) for row in found] == sorted(
        ((row[0], row[2]) for row in series), key=lambda it: (it[0], -it[1])
    )
    assert set(map(tuple, found)) == set(map(tuple, series))


@pytest.mark.parametrize(
    ("span", "compare", "before"),
    [
        (("2026-03-01", "2026-04-01"), "previous", ("2026-02-01", "2026-03-01")),
        (("2026-03-23", "2026-04-06"), "previous", ("2026-03-09", "2026-03-23")),
        (("2026-03-10 12:00", "2026-03-15"), "previous", ("2026-03-06", "2026-03-10 12:00")),
        (("2026-03-01", "2026-04-01"), "1 year", ("2025-03-01", "2025-04-01")),
        (("2026-03-01", "2026-04-01"), "7 days", ("2026-02-22", "2026-03-25")),
    ],
    ids=str,
)
def test_comparison_with_an_earlier_period(server, span, compare, before):
    def sums(span):
        rows = grouped(between(*span), by("country", "site"), "sum(bid)")
        return {(country, site): total for country, site, total in rows}

    now, then = sums(span), sums(before)
    rows = report(server, "sum(bid)", dimensions=["country", "site"], span=span, compare=compare)
    assert len(rows) == len(now | then)
    assert {tuple(row[:2]): row[2:] for row in rows} == {
        key: [now.get(key), then.get(key)] for key in now | then
    }


@pytest.mark.parametrize("zone", [ZONE, "Asia/Kolkata"])
def test_the_nth_bucket_meets_the_nth(server, zone):
    def total(month, day):
        start = datetime(2026, month, 1) + timedelta(days=day)
        rows = between(str(start), str(start + timedelta(days=1)), zone)
        return MEASURES["sum(bid)"](rows) if start.month == month else None

    span = ("2026-03-01", "2026-04-01")
    days = [[instant(f"2026-03-{n + 1:02}", zone), total(3, n), total(2, n)] for n in range(31)]
    found = report(server, "sum(bid)", span=span, grain="day", compare="previous", zone=zone)
    assert found == days


def test_a_view_is_published_or_live(project, serve):
    project.define(SQL)
    server, soon = serve(project), datetime.now(UTC) + timedelta(hours=1)
    server.send("ads", [{"ts": "2026-03-01T12:30:00Z", "bid": 1}, {"ts": soon, "bid": 4}])
    project.penstock("run")
    assert report(server, "mean_bid", "sum(shown)", relation="hourly") == [[1, 1]]
    assert report(server, "mean_bid", "sum(shown)", relation="hourly", live=True) == [[2.5, 2]]
    for live in (False, True):
        assert report(server, "sum(bid)", live=live) == [[5]]
    logged = "SELECT count(*), count(*) FILTER (WHERE rollups = 'hourly') FROM system.queries"
    server.await_rows(f"{logged} WHERE interface = 'report'", [[4, 2]])


def test_csv(server):
    for verbatim, formula in [(False, "'=1+1"), (True, "=1+1")]:
        fields = {"dimensions": ["site"], "measures": ["count"], "verbatim": verbatim}
        reply = post(server, fields, {"Accept": "text/csv"})
        assert "Penstock-Complete-Through" in reply.headers
        assert list(csv.reader(reply.body.decode().splitlines())) == [["site", "count"]] + [
            [formula if site == "=1+1" else site or "", str(count)]
            for site, count in grouped(ROWS, by("site"), "count")
        ]


@pytest.mark.parametrize(
    "fields",
    [
        {"measures": []},
        {"measures": ["nope"]},
        {"measures": ["mean_bid"]},
        {"measures": ["sum(nope)"]},
        {"measures": ["median(bid)"]},
        {"measures": ["sum(bid) + (SELECT 1)"]},
        {"measures": ["count", "count"]},
        {"dimensions": ["nope"]},
        {"dimensions": ['site" FROM hourly --']},
        {"dimension": ["site"]},
        {"filters": [{"column": "nope", "op": "is_null"}]},
        {"filters": [{"column": "bid", "op": "like", "value": 1}]},
        {"filters": [{"column": "bid", "op": "<"}]},
        {"filters": [{"column": "bid", "op": "in", "value": 1}]},
        {"filters": [{"column": "bid", "op": "=", "value": {"a": 1}}]},
        {"from": "some day"},
        {"from": "2026-03-02", "to": "2026-03-01"},
        {"grain": "fortnight"},
        {"grain": "day", "time": "site"},
        {"grain": "day", "zone": "Mars/Olympus"},
        {"grain": "day", "relation": "plain"},
        {"sort": ["site"]},
        {"limit": -1},
        {"compare": "previous", "from": "2026-03-01"},
        {"compare": "soon", "from": "2026-03-01", "to": "2026-03-02"},
        {"compare": "previous", "from": "2026-03-01", "to": "2026-04-01", "grain": "minute"},
    ],
    ids=str,
)
def test_a_wrong_report_is_invalid(server, fields):
    assert post(server, {"measures": ["count"]} | fields).failure() == (400, "invalid")


def test_an_unknown_relation_is_not_found(server):
    for relation in ("nope", "nope.ads", "ads, hourly", "(SELECT 1)", ""):
        reply = post(server, {"relation": relation, "measures": ["count"]})
        assert reply.failure() == (404, "not_found")


@pytest.mark.parametrize(
    "measure",
    [
        "wrong ON nope AS count(*)",
        "wrong ON ads AS sum(nope)",
        "wrong ON ads AS bid",
        "wrong ON ads AS sum(bid) + bid",
        "wrong ON ads AS sum(bid) / (SELECT count(*) FROM hourly)",
        "ctr ON ads AS count(*)",
    ],
)
def test_a_wrong_measure_fails_the_plan(project, measure):
    project.define(f"{SQL}CREATE MEASURE {measure};")
    done = project.attempt("plan")
    assert done.returncode == 1
    assert b"test.sql" in done.stderr
