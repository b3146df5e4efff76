"""The webhook sink, with a receiver that fails at times."""

import ssl
from collections import Counter

import pytest
from project import json_lines
from test_server_guards import write_certificate
from test_sinks import Hook, day, define, deliveries, events, failure, load, parsed, sink_maker

make = pytest.fixture(sink_maker, name="make")


@pytest.fixture
def hook(project, make):
    hook = make(Hook)
    define(project, {"out": hook})
    return hook


def test_a_request(project, hook, monkeypatch):
    hook.keys["token"] = "${TEST_TOKEN}"
    define(project, {"out": hook})
    monkeypatch.delenv("TEST_TOKEN", raising=False)
    assert "TEST_TOKEN" in failure(project)
    monkeypatch.setenv("TEST_TOKEN", "not-a-secret")
    load(project, "first", events(1, 2, 3))
    load(project, "late", events(2)[:1])
    assert hook.headers["Authorization"] == "Bearer not-a-secret"
    assert hook.headers["Content-Type"] == "application/json"
    last = {name: parsed(it) for name, it in hook.requests[-1].items()}
    rows = {(parsed(it["day"]), it["k"], it["total"]) for it in last.pop("rows")}
    assert rows == {(day(2), "a", 2), (day(2), "b", 1), (day(2), None, 1)}
    assert last.pop("revision") == deliveries(project)[-1]["revision"]
    expected = {"sink": "out", "relation": "daily", "from": day(2), "to": day(3)}
    assert last == expected | {"null_time": False}
    assert "not-a-secret" not in (project.folder / "lake/_sinks/out.json").read_text()


@pytest.mark.parametrize("fault", [307, 400, 503, "no answer"])
def test_only_a_2xx_acknowledges(project, hook, fault):
    load(project, "first", events(1, 2))
    project.write("late.jsonl", json_lines(events(2, 3)))
    faults = [fault]
    hook.fault = lambda: faults.pop() if faults else None
    assert (str(fault) if fault != "no answer" else "`out`") in failure(project)
    before = len(hook.requests)
    project.penstock("run")
    assert len(hook.requests) > before
    hook.assert_same(9)


def test_requests_are_bounded_and_split_no_interval(project, hook):
    sizes = [3000] * 6 + [12_000, 3000]
    rows = [{"ts": day(n), "k": k, "n": 1} for n, size in enumerate(sizes) for k in range(size)]
    project.write("first.jsonl", json_lines(rows))
    hook.fault = lambda: 503 if any(it["rows"] for it in hook.requests) else None
    failure(project)
    hook.fault = lambda: None
    project.penstock("run")
    hook.assert_same(len(rows))
    days = [Counter(row["day"] for row in it["rows"]) for it in hook.requests]
    assert sorted(n for it in days for n in it.values()) == sorted(sizes)
    assert max(it.total() for it in days) <= 22_000


def test_another_url_gets_everything_again(project, hook, make):
    load(project, "first", events(1, 2))
    other = make(Hook)
    define(project, {"out": other})
    project.penstock("run")
    other.assert_same(6)


def test_a_secret_in_the_url_is_not_shown(project, hook):
    hook.keys["url"] += "?key=not-a-secret"
    define(project, {"out": hook})
    load(project, "first", events(1))
    project.write("late.jsonl", json_lines(events(2)))
    hook.fault = lambda: "no answer"
    assert "not-a-secret" not in failure(project) + str(deliveries(project))
    assert "not-a-secret" not in (project.folder / "lake/_sinks/out.json").read_text()


def test_tls_trusts_only_the_given_certificate(project, make):
    write_certificate(project, "receiver")
    write_certificate(project, "other")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(project.folder / "receiver.crt", project.folder / "receiver.key")
    hook = make(Hook, tls=context)
    project.write("first.jsonl", json_lines(events(1)))
    for trusted in [None, "other.crt"]:
        hook.keys["tls_ca"] = trusted
        define(project, {"out": hook})
        assert "certificate" in failure(project)
    hook.keys["tls_ca"] = "receiver.crt"
    define(project, {"out": hook})
    project.penstock("run")
    hook.assert_same(3)
