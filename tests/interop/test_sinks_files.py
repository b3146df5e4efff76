"""The files sink, on disk and in a stand-in for S3."""

import csv
import io
import time

import pytest
from project import json_lines
from test_sinks import Bucket, Files, day, define, events, failure, load, parsed, sink_maker

make = pytest.fixture(sink_maker, name="make")
# The rows without a time have a range that holds no instant.
NO_TIME = parsed("0001-01-01T00:00:00Z")


def intervals(files):
    return {parsed(it["from"]): it for it in files.manifest()["intervals"]}


def listed(files):
    return {"manifest.json", *(it["file"] for it in intervals(files).values() if it["file"])}


def test_the_manifest(project):
    files = Files(project)
    define(project, {"out": files})
    load(project, "first", events(1, 2, None))
    load(project, "late", events(4))
    before = intervals(files)
    load(project, "late", events(2))
    manifest, after = files.manifest(), intervals(files)
    assert (manifest["format"], manifest["relation"]) == (1, "daily")
    columns = [(it["name"], it["type"]) for it in manifest["columns"]]
    assert columns == [("day", "TIMESTAMP"), ("k", "TEXT"), ("total", "BIGINT")]
    shapes = {at: (parsed(it["to"]), it["null_time"], it["rows"]) for at, it in after.items()}
    assert shapes == {
        NO_TIME: (NO_TIME, True, 3),
        day(1): (day(2), False, 3),
        day(2): (day(3), False, 3),
        day(4): (day(5), False, 0),
    }
    assert after[day(4)]["file"] is None
    assert [after[NO_TIME], after[day(1)]] == [before[NO_TIME], before[day(1)]]
    for at in [day(2), day(4)]:
        assert before[at]["revision"] < after[at]["revision"] <= manifest["revision"]
        assert before[at]["file"] != after[at]["file"]


@pytest.mark.parametrize("kind", [Files, Bucket])
def test_replaced_files_stay_until_vacuum_after(project, make, kind):
    files = make(kind)
    define(project, {"out": files})
    load(project, "first", events(1, 2))
    first = listed(files)
    load(project, "first", events(2, 3))
    assert files.names() == first | listed(files) != listed(files)
    second = listed(files)
    define(project, {"out": files}, vacuum_after="1 second")
    time.sleep(1)
    load(project, "late", events(4))
    assert second < files.names() == listed(files)
    files.assert_same(9)


@pytest.mark.parametrize("verbatim", [None, True])
def test_csv(project, verbatim):
    files = Files(project, format="csv", verbatim=verbatim)
    define(project, {"out": files})
    load(project, "first", [{"ts": day(1), "k": k, "n": 1} for k in ['a,"b"\nc', "=1+1"]])
    (interval,) = intervals(files).values()
    assert interval["file"].endswith(".csv")
    header, *rows = csv.reader(io.StringIO(files.read(interval["file"]).decode()))
    assert header == ["day", "k", "total"]
    keys = {'a,"b"\nc', "=1+1" if verbatim else "'=1+1"}
    assert {(parsed(at), k, n) for at, k, n in rows} == {(day(1), k, "1") for k in keys}


def test_another_format_or_a_lost_folder_gets_everything_again(project):
    files = Files(project, format="csv")
    define(project, {"out": files})
    load(project, "first", events(1, 2))
    files.keys["format"] = "parquet"
    define(project, {"out": files})
    project.penstock("run")
    files.assert_same(6)
    (project.folder / "export").rename(project.folder / "gone")
    project.penstock("run")
    files.assert_same(6)


def test_a_delivery_counts_only_once_its_manifest_is_written(project, make):
    bucket = make(Bucket)
    define(project, {"out": bucket})
    load(project, "first", events(1, 2))
    before = bucket.rows()
    project.write("late.jsonl", json_lines(events(2, 3)))
    for name in [".parquet", "manifest.json"]:
        bucket.refuses = lambda method, key, name=name: method == "PUT" and key.endswith(name)
        assert "not-a-secret" not in failure(project)
        assert bucket.rows() == before
    bucket.refuses = lambda *_: False
    project.penstock("run")
    bucket.assert_same(9)


def test_an_option_from_a_variable(project, make, monkeypatch):
    bucket = make(Bucket)
    bucket.keys["options"]["aws_secret_access_key"] = "${TEST_SECRET}"
    define(project, {"out": bucket})
    project.write("first.jsonl", json_lines(events(1)))
    monkeypatch.delenv("TEST_SECRET", raising=False)
    project.penstock("plan")
    assert "TEST_SECRET" in failure(project)
    monkeypatch.setenv("TEST_SECRET", "not-a-secret")
    project.penstock("run")
    bucket.assert_same(3)


@pytest.mark.parametrize("content", ["not JSON", '{"name": "a web app"}'])
def test_a_manifest_of_others_is_left_alone(project, content):
    define(project, {"out": Files(project)})
    (project.folder / "export").mkdir()
    project.write("export/manifest.json", content)
    project.write("first.jsonl", json_lines(events(1)))
    assert "manifest.json" in failure(project)
    assert (project.folder / "export/manifest.json").read_text() == content
