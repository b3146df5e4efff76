"""A table's versions, and their export as JSON Schema, by the command line and over HTTP."""

import json

import pytest
from jsonschema import Draft202012Validator

FIRST = "CREATE TABLE t (ts TIMESTAMP NOT NULL, cc TEXT, n INT) WITH (time = 'ts');"
SECOND = """
CREATE TABLE t (
    ts TIMESTAMP NOT NULL, country TEXT WITH (renamed_from = 'cc') COMMENT 'ISO 3166 code',
    n BIGINT, tiny TINYINT, flag BOOLEAN, x DOUBLE, price DECIMAL(5, 2), day DATE, doc JSON,
    tags ARRAY<INT>, device STRUCT<os TEXT, v SMALLINT>, plan TEXT NOT NULL DEFAULT 'free',
    is_big BOOLEAN GENERATED ALWAYS AS (n > 100)
) WITH (time = 'ts');
"""
TIME = {"ts": "2026-03-01T12:00:00Z"}
GOOD = [
    {},
    {"country": "DE", "n": 2**63 - 1, "tiny": -128, "flag": True, "x": 1, "price": -999.99},
    {"day": "2026-03-01", "doc": [1, {"a": None}], "plan": "pro"},
    {"tags": [1, None], "device": {"os": "ios", "v": 17}},
    dict.fromkeys(["country", "n", "flag", "x", "price", "day", "doc", "tags", "device"]),
    {"undeclared": 1, "device": {"undeclared": 2}},
]
BAD = [
    {"ts": None},
    {"plan": None},
    {"n": 2**63},
    {"n": 2.5},
    {"n": "many"},
    {"tiny": 128},
    {"flag": "perhaps"},
    {"x": []},
    {"price": 1000},
    {"day": "2026-02-30"},
    {"tags": 1},
    {"tags": ["a"]},
    {"device": []},
    {"device": {"v": 2**15}},
]


@pytest.fixture(scope="module")
def server(new_project, serve_for_module):
    project = new_project()
    project.define(FIRST)
    server = serve_for_module(project)
    assert server.send("t", [TIME | {"cc": "DE"}]).counts() == (1, 0, 0)
    project.define(SECOND)
    project.penstock("run")
    return server


def validator(server, version="latest"):
    schema = server.get(f"/v1/tables/t/schemas/{version}").json()
    assert schema["$schema"] == Draft202012Validator.META_SCHEMA["$id"]
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema, format_checker=Draft202012Validator.FORMAT_CHECKER)


@pytest.mark.parametrize(
    ("event", "is_good"),
    [*((TIME | it, True) for it in GOOD), *((TIME | it, False) for it in BAD), ({"n": 1}, False)],
    ids=str,
)
def test_the_schema_and_the_table_agree(server, event, is_good):
    assert validator(server).is_valid(event) == is_good
    assert server.send("t", [event]).counts() == (is_good, not is_good, 0)


def test_each_version_is_exported_as_it_was(server):
    first, latest = validator(server, 1), validator(server)
    assert set(first.schema["properties"]) == {"ts", "cc", "n"}
    assert not first.is_valid(TIME | {"n": 2**31})
    assert latest.is_valid(TIME | {"n": 2**31})
    assert latest.schema == validator(server, 2).schema
    assert latest.schema["properties"]["country"]["description"] == "ISO 3166 code"
    assert "is_big" not in latest.schema["properties"]
    for options, expected in [((), latest), (("--version", 1), first)]:
        assert json.loads(server.project.penstock("schema", "t", *options)) == expected.schema


def test_versions_are_listed(server):
    versions = server.get("/v1/tables/t/schemas").json()["versions"]
    listed = [[it["version"], c["name"], c["type"]] for it in versions for c in it["columns"]]
    assert listed[:6] == [
        [1, "ts", "TIMESTAMP"],
        [1, "cc", "TEXT"],
        [1, "n", "INT"],
        [2, "ts", "TIMESTAMP"],
        [2, "country", "TEXT"],
        [2, "n", "BIGINT"],
    ]
    assert any("cc" in it and "country" in it for it in versions[1]["changes"])
    stored = "SELECT version, column_name, data_type FROM system.schema_versions"
    assert server.rows(f"{stored} ORDER BY version, position") == listed


@pytest.mark.parametrize("path", ["nope/schemas", "nope/schemas/1", "t/schemas/0", "t/schemas/3"])
def test_what_does_not_exist(server, path):
    assert server.get(f"/v1/tables/{path}").failure() == (404, "not_found")


def test_the_export_needs_no_server(project):
    project.define(FIRST)
    project.penstock("run")
    schema = json.loads(project.penstock("schema", "t"))
    Draft202012Validator.check_schema(schema)
    assert schema["required"] == ["ts"]
    missing = project.attempt("schema", "t", "--version", 2)
    assert (missing.returncode, missing.stdout) == (1, b"")
