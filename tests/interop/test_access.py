"""Roles and tokens: for each role, interface and kind of relation, nothing leaks."""

import json
import re
from base64 import b64encode
from contextlib import ExitStack, closing

import psycopg
import pytest
from adbc_driver_flightsql import DatabaseOptions
from adbc_driver_flightsql import dbapi as flight
from server import ANY_PORT, eventually

LISTENERS = ("serve", "--postgres", "127.0.0.1:0", "--flight", "127.0.0.1:0")
OWNER = "made-up-for-this-test"
SQL = """
CREATE TABLE ads.clicks (ts TIMESTAMP NOT NULL, publisher_id BIGINT, note TEXT, amount BIGINT)
WITH (time = 'ts');
CREATE TABLE ads.accounts (id BIGINT PRIMARY KEY, publisher_id BIGINT, note TEXT, amount BIGINT);
CREATE MATERIALIZED VIEW ads.hourly AS
SELECT date_trunc('hour', ts) AS hour, publisher_id, note, sum(amount) AS amount
FROM ads.clicks GROUP BY 1, 2, 3;
CREATE MATERIALIZED VIEW ads.totals AS
SELECT date_trunc('hour', ts) AS hour, sum(amount) AS amount FROM ads.clicks GROUP BY 1;
CREATE VIEW ads.plain AS SELECT * FROM ads.hourly;
CREATE TABLE countries (code TEXT PRIMARY KEY);
CREATE TABLE vault.salaries (ts TIMESTAMP NOT NULL, hushed BIGINT COMMENT 'hushed')
WITH (time = 'ts');
CREATE MATERIALIZED VIEW vault.payroll AS
SELECT date_trunc('hour', ts) AS hour, sum(hushed) AS hushed FROM vault.salaries GROUP BY 1;
CREATE MEASURE hushed_total ON vault.salaries AS sum(hushed);
"""
ROLES = """
[roles.nobody]
read = []
[roles.analyst]
read = ["ads.*", "countries"]
team = "growth"
[roles.viewer]
read = ["ads.plain", "ads.totals"]
[roles.raw]
read = ["ads.clicks"]
[roles.producer]
write = ["ads.clicks"]
[roles.steward]
admin = ["ads.*"]
team = "growth"
[roles.reader]
read = ["*"]
[roles.monitor]
read = ["system.*"]
[roles.root]
admin = ["*"]
[roles.customer]
read = ["ads.*", "countries"]
filters = { "*" = "publisher_id = $publisher", countries = "true" }
"""


def family(name, *suffixes):
    return {name, *(f"{name}_{suffix}" for suffix in suffixes)}


KEYED = ("changes", "history", "history_live", "rejected")
CLICKS, TOTALS = family("ads.clicks", "rejected"), family("ads.totals", "live")
PLAIN, COUNTRIES = family("ads.plain", "live"), family("public.countries", *KEYED)
ADS = CLICKS | TOTALS | PLAIN | family("ads.accounts", *KEYED) | family("ads.hourly", "live")
VAULT = family("vault.salaries", "rejected") | family("vault.payroll", "live")
BY_RELATION = ["runs", "restatements", "schema_versions", "deliveries", "reads", "stale_reads"]
SYSTEM = {f"system.{name}" for name in ["queries", *BY_RELATION]}
EVERYTHING = ADS | COUNTRIES | VAULT | SYSTEM
READS = {
    "nobody": set(),
    "analyst": ADS | COUNTRIES,
    "viewer": PLAIN | TOTALS,
    "raw": CLICKS,
    "producer": set(),
    "steward": ADS | SYSTEM,
    "reader": EVERYTHING - SYSTEM,
    "monitor": SYSTEM,
    "root": EVERYTHING,
    "customer": {it for it in (ADS | COUNTRIES) - TOTALS if not it.endswith("_rejected")},
}
FILTERED = sorted(READS["customer"] - COUNTRIES)
WRITES = {
    "producer": {"ads.clicks"},
    "steward": {"ads.clicks", "ads.accounts"},
    "root": {"ads.clicks", "ads.accounts", "vault.salaries"},
}
INTERFACES = ["http", "postgres", "flight"]
UNKNOWN = {"http": "query_failed", "report": "not_found", "postgres": "42P01"}
# The customer is publisher 1, whose rows alone survive a cast of `note` and a division by `amount`.
OWN = {"publisher_id": 1, "note": "7", "amount": 5}
OTHERS = [{"publisher_id": it, "note": "secret", "amount": 0} for it in (2, None)]
OTHERS.append({"publisher_id": 3, "note": "secret", "amount": 1000})


class Refused(Exception):
    def __init__(self, code, message):
        self.code, self.message = code, message


class Client:
    """One token, on each interface."""

    def __init__(self, server, name, token):
        self.server, self.name, self.token = server, name, token
        self.headers = {"Authorization": f"Bearer {token}"}
        self.connections, self.stack = {}, ExitStack()

    def close(self):
        self.stack.close()

    def connection(self, interface):
        if interface not in self.connections:
            self.connections[interface] = self.stack.enter_context(self._connect(interface))
        return self.connections[interface]

    def _connect(self, interface):
        if interface == "flight":
            bearer = {DatabaseOptions.AUTHORIZATION_HEADER.value: f"Bearer {self.token}"}
            url = f"grpc://{self.server.flight}"
            return flight.connect(url, db_kwargs=bearer if self.token else {}, autocommit=True)
        url = f"postgresql://{self.server.postgres}/penstock"
        return psycopg.connect(url, user=self.name, password=self.token, autocommit=True)

    def _post(self, path, body):
        reply = self.server.request("POST", path, json.dumps(body), self.headers)
        if reply.status != 200:
            raise Refused(reply.json()["code"], reply.json()["error"])
        return reply.json()["rows"]

    def report(self, relation, **fields):
        return self._post("/v1/report", {"relation": relation, **fields})

    def rows(self, sql, interface="http"):
        if interface == "http":
            return self._post("/v1/sql", {"sql": sql})
        try:
            with self.connection(interface).cursor() as cursor:
                cursor.execute(sql)
                return [list(row) for row in cursor.fetchall()]
        except psycopg.Error as error:
            said = f"{error.diag.message_primary or error}\n{error.diag.message_hint}"
            raise Refused(error.sqlstate, said) from error
        except flight.Error as error:
            raise Refused(error.status_code.name, str(error)) from error

    def count(self, relation, interface):
        if interface == "report":
            return self.report(relation, measures=["count"])[0][0]
        return self.rows(f"SELECT count(*) FROM {relation}", interface)[0][0]


def refusal(call, *arguments, **fields):
    with pytest.raises(Refused) as refused:
        call(*arguments, **fields)
    return refused.value


def create_token(project, name, role, *options):
    return project.penstock("token", "create", name, "--role", role, *options).decode().strip()


def send_rows(server, hour, first_id):
    ts, rows = f"2026-03-01T{hour}:30:00Z", [OWN, *OTHERS]
    bad = {"amount": "secret"}
    server.send("ads.clicks", [*({"ts": ts} | it for it in rows), bad])
    server.send("ads.accounts", [*({"id": first_id + n} | it for n, it in enumerate(rows)), bad])
    server.send("vault.salaries", [{"ts": ts, "hushed": 1}, {"hushed": "secret"}])


@pytest.fixture(scope="module")
def server(new_project, serve_for_module):
    """Has rows in files, in restated intervals, and only in its log."""
    project = new_project()
    project.define(SQL, token=OWNER, flush_after="1 hour")
    project.append("penstock.toml", ROLES)
    server = serve_for_module(project, *LISTENERS, token=OWNER)
    server.send("countries", [{"code": "DE"}])
    for first_id in (10, 20):
        send_rows(server, 12, first_id)
        project.penstock("run")
        server.rows("SELECT max(amount), max(hushed) FROM ads.hourly, vault.payroll")
    send_rows(server, 13, 30)
    return server


@pytest.fixture(scope="module")
def clients(server):
    tokens = {role: [role] for role in READS} | {
        "customer": ["customer", "--set", "publisher=1"],
        "rival": ["customer", "--set", "publisher=3"],
    }
    made = {name: create_token(server.project, name, *how) for name, how in tokens.items()}
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(closing(Client(server, name, token)))
            for name, token in (made | {"owner": OWNER}).items()
        }


def names_in(text, relations):
    """Those of the relations that the text names."""
    return {it for it in relations if re.search(rf"\b{it.split('.')[1]}\b", text)}


@pytest.mark.parametrize("interface", [*INTERFACES, "report"])
@pytest.mark.parametrize("role", READS)
def test_a_role_reads_what_it_is_granted_and_the_rest_does_not_exist(clients, role, interface):
    client = clients[role]
    missing = refusal(client.count, "ads.zzzzzzzz", interface)
    assert missing.code == UNKNOWN.get(interface, "NOT_FOUND")

    def wording(refused, relation):
        first = re.split("[\n;]", refused.message.replace(relation, "NAME"))[0]
        return refused.code, first.replace(relation.removeprefix("public."), "NAME")

    for relation in sorted(EVERYTHING - READS[role]):
        refused = refusal(client.count, relation, interface)
        assert wording(refused, relation) == wording(missing, "ads.zzzzzzzz")
        assert names_in(refused.message, EVERYTHING - READS[role]) <= {relation}
    for relation in sorted(READS[role]):
        found = client.count(relation, interface)
        if role == "customer" and relation in FILTERED:
            own = f"SELECT count(*) FROM {relation} WHERE publisher_id = 1"
            assert 0 < found == clients["owner"].rows(own)[0][0], relation
        elif relation not in SYSTEM:
            assert found == clients["owner"].count(relation, "http"), relation


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize(
    "sql",
    [
        "SELECT (SELECT max(hushed) FROM {})",
        "SELECT 1 FROM ads.clicks WHERE EXISTS (SELECT 1 FROM {} WHERE false)",
        "SELECT 1 FROM ads.clicks ORDER BY (SELECT max(hushed) FROM {})",
        "WITH it AS (SELECT * FROM {}) SELECT * FROM it LIMIT 0",
        "SELECT nope FROM {}",
        "SELECT * FROM penstock.{}",
        "DESCRIBE {}",
        "SHOW COLUMNS FROM {}",
        "EXPLAIN SELECT * FROM {}",
        "EXPLAIN ANALYZE SELECT * FROM {}",
    ],
)
def test_no_kind_of_statement_tells_a_relation_from_a_missing_one(clients, interface, sql):
    hidden, missing = (
        refusal(clients["analyst"].rows, sql.format(it), interface)
        for it in ("vault.salaries", "other.whatever")
    )
    message = hidden.message.replace("vault", "other").replace("salaries", "whatever")
    assert (hidden.code, message) == (missing.code, missing.message)


@pytest.mark.parametrize("role", ["nobody", "viewer", "customer"])
def test_suggestions_name_nothing_hidden(clients, role):
    for relation in EVERYTHING - READS[role]:
        for typo in (relation[:-1], relation.split(".")[1]):
            if f"public.{typo}" not in READS[role]:
                message = refusal(clients[role].count, typo, "http").message
                hidden = (it for it in EVERYTHING - READS[role] if typo != it)
                assert [it for it in hidden if re.search(rf"{it}\b", message)] == []
    for relation in ("vault.salaries", "ads.plain"):
        refused = refusal(clients[role].report, relation, measures=["hushed_totl"])
        assert "hushed_total" not in refused.message


@pytest.mark.parametrize("role", READS)
def test_listings_show_only_what_is_readable(clients, role):
    client, readable = clients[role], READS[role]
    standard = "SELECT DISTINCT table_schema, table_name FROM information_schema."
    classes = "SELECT nspname, relname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace"
    objects = client.connection("flight").adbc_get_objects().read_all().to_pylist()
    listings = {
        "SHOW TABLES": [row[1:3] for row in client.rows("SHOW TABLES")],
        "pg_class": client.rows(f"{classes} WHERE relkind IN ('r', 'v', 'm')", "postgres"),
        "GetTables": [
            (schema["db_schema_name"], table["table_name"])
            for catalog in objects
            for schema in catalog["catalog_db_schemas"]
            for table in schema["db_schema_tables"]
        ],
    } | {
        f"{table} by {interface}": client.rows(standard + table, interface)
        for table in ("tables", "columns")
        for interface in INTERFACES
    }
    for listing, rows in listings.items():
        own = ("information_schema", "pg_catalog")
        found = {f"{schema}.{name}" for schema, name in rows if schema not in own}
        assert found <= readable, listing
        assert found >= {it for it in readable if "_" not in it}, listing

    if not readable & VAULT:
        catalog = ["namespace", "class", "attribute", "description", "type", "views", "tables"]
        texts = [client.rows(f"SELECT * FROM pg_{it}", "postgres") for it in catalog] + [
            client.rows(f"SELECT * FROM information_schema.{table}", interface)
            for table in ("schemata", "views", "columns")
            for interface in INTERFACES
        ]
        assert not re.search("vault|salaries|payroll|hushed", str([texts, objects]))


@pytest.mark.parametrize("role", READS)
def test_events_schemas_and_metrics(server, clients, role):
    headers = clients[role].headers
    missing = server.get("/v1/tables/vault.nope/schemas", headers).failure()
    for table in ("ads.clicks", "ads.accounts", "vault.salaries"):
        may_write = table in WRITES.get(role, ())
        reply = server.send(table, "", headers)
        assert reply.status == 200 if may_write else reply.failure() == (403, "forbidden")
        for path in ("schemas", "schemas/latest"):
            reply = server.get(f"/v1/tables/{table}/{path}", headers)
            may_see = may_write or table in READS[role]
            assert reply.status == 200 if may_see else reply.failure() == missing
            assert b"hushed" not in reply.body or may_see
    reply = server.send("vault.salarie", "", headers)
    assert reply.status == (404 if role == "root" else 403)
    assert role == "root" or b"salaries" not in reply.body
    assert server.get("/metrics", headers).status == (200 if role in ("monitor", "root") else 403)


def test_a_refused_event_is_not_stored(server, clients):
    before = [server.value(f"SELECT count(*) FROM {it}") for it in sorted(CLICKS)]
    for role in ("analyst", "customer"):
        rows = [{"ts": "2026-03-01T12:00:00Z"} | OWN, {"amount": "bad"}]
        assert server.send("ads.clicks", rows, clients[role].headers).status == 403
    assert [server.value(f"SELECT count(*) FROM {it}") for it in sorted(CLICKS)] == before


@pytest.mark.parametrize("relation", FILTERED)
def test_no_error_shows_a_row_that_is_filtered_out(clients, relation):
    cast, division = "CAST(note AS BIGINT) > 0", "100 / amount > 0"
    queries = [
        f"SELECT count(*) FROM {relation} WHERE {cast}",
        f"SELECT count(*) FROM {relation} WHERE {division}",
        f"SELECT count(*) FROM {relation} WHERE publisher_id = 1 OR {cast}",
        f"SELECT count(*) FROM {relation} WHERE 1 / (publisher_id - 2) < 0",
        f"SELECT count(*) FILTER (WHERE {cast}) FROM {relation}",
        f"SELECT count(*) FROM (SELECT * FROM {relation} ORDER BY 100 / amount LIMIT 9)",
        f"SELECT count(*) FROM {relation} JOIN (VALUES (7)) v (n) ON CAST(note AS BIGINT) = n",
        f"SELECT count(*) FROM {relation} WHERE CAST(note AS BIGINT) IN (SELECT 7)",
        f"SELECT sum(n) FROM (SELECT note, count(*) n FROM {relation} GROUP BY 1) WHERE {cast}",
    ]
    expected = [[clients["customer"].count(relation, "http")]]
    for n, sql in enumerate(queries):
        assert clients["customer"].rows(sql, INTERFACES[n % 3]) == expected, sql
    assert "secret" in refusal(clients["analyst"].rows, queries[0]).message


@pytest.mark.parametrize("interface", INTERFACES)
def test_a_filter_holds_wherever_its_relation_is_named(clients, interface):
    for sql in [
        "SELECT max(note) FROM ads.clicks WHERE publisher_id = 2 OR true",
        "SELECT (SELECT max(note) FROM ads.clicks)",
        "SELECT max(b.note) FROM ads.clicks a FULL JOIN ads.accounts b ON a.amount < b.amount",
        "SELECT max(note) FROM (SELECT note FROM ads.clicks UNION SELECT note FROM ads.plain_live)",
        "WITH clicks AS (SELECT 1 AS publisher_id, note FROM ads.clicks) "
        "SELECT max(note) FROM clicks",
        'SELECT max(note) FROM "ads"."clicks" AS countries',
        "SELECT max(note) FROM ADS.CLICKS",
        "SELECT max(note) FROM ads.clicks WHERE _source = 'http'",
        "SELECT max(note) FROM ads.clicks AS c (ts, amount, note, publisher_id)",
    ]:
        assert clients["customer"].rows(sql, interface) == [["7"]], sql


def test_a_filter_holds_in_reports_and_under_a_search_path(server, clients):
    customer = clients["customer"]
    for relation in FILTERED:
        assert customer.report(relation, dimensions=["note"], live=True) == [["7"]]
    either = [{"column": "publisher_id", "op": "!=", "value": 1}]
    assert customer.report("ads.clicks", measures=["count"], filters=either) == [[0]]
    with closing(Client(server, "customer", customer.token)) as session:
        session.connection("postgres").execute("SET search_path = vault, ads")
        assert session.rows("SELECT max(note) FROM clicks", "postgres") == [["7"]]
        assert refusal(session.count, "salaries", "postgres").code == "42P01"


def test_a_parameter_cannot_stand_in_for_a_tokens_value(server, clients):
    sql = "SELECT count(*) FROM ads.clicks WHERE publisher_id = $publisher"
    assert server.rows(sql, headers=clients["customer"].headers, params={"publisher": 2}) == [[0]]


@pytest.mark.parametrize("interface", INTERFACES)
def test_explain_needs_all_that_the_plan_scans(clients, interface):
    def explain(role, relation, how=""):
        return str(clients[role].rows(f"EXPLAIN {how} SELECT * FROM {relation}", interface))

    forbidden = {"http": "forbidden", "postgres": "42501", "flight": "UNAUTHORIZED"}[interface]
    assert "hourly" in explain("analyst", "ads.plain")
    assert "totals" in explain("viewer", "ads.totals")
    for role, relation in [
        ("viewer", "ads.plain"),
        ("viewer", "ads.totals_live"),
        ("customer", "ads.clicks"),
    ]:
        for how in ("", "ANALYZE", "VERBOSE"):
            refused = refusal(explain, role, relation, how)
            assert refused.code == forbidden
            assert not names_in(refused.message, EVERYTHING - READS[role])


def test_the_rewrite_uses_only_readable_rollups(server, clients):
    for role, total in {"analyst": 3015, "raw": 3015, "customer": 15, "rival": 3000}.items():
        sql = f"SELECT sum(amount) AS for_{role} FROM ads.clicks"
        assert clients[role].rows(sql) == [[total]]
        logged = "SELECT coalesce(rollups, '') FROM system.queries WHERE sql = $1"
        used = names_in(server.value(logged, params=[sql]), ADS)
        assert used <= READS.get(role, READS["customer"])
        assert used or role != "analyst"
    plan = str(clients["raw"].rows("EXPLAIN SELECT sum(amount) FROM ads.clicks"))
    assert names_in(plan, ADS) == {"ads.clicks"}


@pytest.mark.parametrize("interface", INTERFACES)
def test_the_cache_keeps_roles_and_tokens_apart(server, clients, interface):
    sql = f"SELECT sum(amount) AS cached_by_{interface} FROM ads.clicks"
    for _ in range(2):
        for name, total in {"owner": 3015, "customer": 15, "rival": 3000, "raw": 3015}.items():
            assert clients[name].rows(sql, interface) == [[total]]
        refusal(clients["viewer"].rows, sql, interface)
    hits = "SELECT count(*) FROM system.queries WHERE sql = $1 AND cached"
    eventually(lambda: server.value(hits, params=[sql]) >= 4)


@pytest.mark.parametrize("interface", INTERFACES)
def test_an_admin_sees_its_own_part_of_the_history(clients, interface):
    def seen(role, column, table):
        sql = f"SELECT DISTINCT {column} FROM system.{table}"
        return {value for (value,) in clients[role].rows(sql, interface)}

    for table in set(BY_RELATION) - {"deliveries"}:
        everything = seen("root", "relation", table)
        assert everything & VAULT, table
        assert seen("monitor", "relation", table) >= everything & (ADS | VAULT), table
        assert set() < seen("steward", "relation", table) <= ADS, table
    for role in ("analyst", "reader"):
        clients[role].count("ads.clicks", interface)
    assert seen("steward", "team", "queries") == {"growth"}
    assert "analyst" in seen("steward", "role", "queries")
    assert seen("root", "team", "queries") >= {"growth", "reader"}
    through = "SELECT count(*) FROM system.runs WHERE 1 / (ascii(relation) - ascii('v')) = 0"
    assert clients["steward"].rows(through, interface)[0][0] > 0
    assert "hushed" not in str(seen("steward", "sql", "stale_reads"))


@pytest.mark.parametrize("interface", INTERFACES)
def test_no_interface_reads_or_writes_a_file(server, clients, interface):
    server.project.write("private.csv", "word\nswordfish\n")
    for sql in [
        "SELECT * FROM 'private.csv'",
        f"SELECT * FROM '{server.project.folder}/lake/_access/tokens.json'",
        "SELECT * FROM read_csv('private.csv')",
        "SELECT pg_read_file('private.csv')",
        "COPY countries TO 'made.csv'",
        "COPY countries FROM 'private.csv'",
        "EXPLAIN ANALYZE COPY countries TO 'made.csv'",
        "CREATE EXTERNAL TABLE made STORED AS CSV LOCATION 'private.csv'",
    ]:
        assert "swordfish" not in refusal(clients["owner"].rows, sql, interface).message
    assert refusal(clients["owner"].count, "'private.csv'", "report").code == "not_found"
    assert not (server.project.folder / "made.csv").exists()


def assert_shut_out(client):
    assert refusal(client.count, "countries", "http").code == "unauthorized"
    assert refusal(client.count, "countries", "report").code == "unauthorized"
    assert re.search("password|token", refusal(client.count, "countries", "postgres").message)
    assert refusal(client.count, "countries", "flight").code == "UNAUTHENTICATED"


def test_a_wrong_token_gets_nothing(server, clients):
    token = clients["analyst"].token
    for wrong in ("", token[:-1], f"{token}x", "analyst"):
        with closing(Client(server, "analyst", wrong)) as client:
            assert_shut_out(client)
    with closing(Client(server, "root", token)) as client:
        assert "password" in refusal(client.count, "countries", "postgres").message


@pytest.fixture
def small(project):
    """Has roles, and no `token` of its own."""
    project.define("CREATE TABLE countries (code TEXT); CREATE TABLE orders (n BIGINT);")
    project.append("penstock.toml", '[roles.analyst]\nread = ["countries"]\n')
    return project


def test_the_life_of_a_token(small, serve):
    early = create_token(small, "early", "analyst")
    server = serve(small, *LISTENERS)
    assert server.ask("SELECT 1").failure() == (401, "unauthorized")
    assert server.send("orders", [{"n": 1}]).failure() == (401, "unauthorized")
    for path in ("/metrics", "/v1/tables/orders/schemas", "/v1/tables/nope/schemas"):
        assert server.get(path).failure() == (401, "unauthorized")
    assert server.get("/healthz").status == server.get("/openapi.json").status == 200

    late = create_token(small, "late", "analyst", "--expires", "90 days")
    listed = small.penstock("token", "list", "--format", "json").decode()
    assert all(f'"{it}"' in listed for it in ("early", "late", "analyst"))
    with closing(Client(server, "late", late)) as client:
        assert [client.count("countries", it) for it in INTERFACES] == [0, 0, 0]
        small.penstock("token", "revoke", "late")
        assert refusal(client.count, "countries", "postgres").code == "28000"
    with closing(Client(server, "late", late)) as client:
        assert_shut_out(client)
        again = create_token(small, "late", "analyst")
        assert_shut_out(client)

    brief = Client(server, "brief", create_token(small, "brief", "analyst", "--expires", "1s"))
    eventually(lambda: server.ask("SELECT 1", brief.headers).status == 401, pause=0.2)

    small.penstock("token", "revoke", "early")
    written = server.log() + listed + small.penstock("token", "list").decode()
    server.kill()
    server.start()
    assert refusal(Client(server, "early", early).count, "countries", "http").code == "unauthorized"
    assert Client(server, "late", again).count("countries", "http") == 0
    server.stop()

    assert json.loads((small.folder / "lake/_access/tokens.json").read_text())["format"] == 1
    files = (path.read_bytes() for path in small.folder.rglob("*") if path.is_file())
    stored = b"".join(files) + written.encode()
    for token in map(str.encode, (early, late, again)):
        assert not any(it in stored for it in (token[-20:], token.hex().encode(), b64encode(token)))


def test_edits_of_a_role_reach_open_connections_and_the_cache(small, serve):
    server = serve(small, *LISTENERS)
    settings = (small.folder / "penstock.toml").read_text()
    with closing(Client(server, "ann", create_token(small, "ann", "analyst"))) as client:
        small.write("one.csv", "code\nDE\nFR\n")
        small.penstock("load", "countries", "one.csv")
        for edited, count in [
            (settings, 2),
            (settings + "filters = { countries = \"code = 'DE'\" }\n", 1),
            (settings + "filters = { countries = \"code = 'US'\" }\n", 0),
            # The token has no such value.
            (settings + 'filters = { countries = "code = $country" }\n', None),
            (settings.replace("countries", "orders"), None),
            (settings, 2),
            (settings.replace("analyst", "renamed"), None),
        ]:
            small.write("penstock.toml", edited)
            small.penstock("run")
            for interface in INTERFACES:
                if count is None:
                    refusal(client.count, "countries", interface)
                else:
                    assert client.count("countries", interface) == count


def test_a_tokens_values_are_data(small, serve):
    filters = '{ countries = "code = $code", orders = "array_has($ns, n)" }'
    small.append("penstock.toml", f'[roles.shop]\nread = ["*"]\nfilters = {filters}\n')
    small.write("one.csv", "code\nDE\n42\n' OR ''='\n")
    small.write("two.csv", "n\n1\n2\n3\n")
    small.penstock("load", "countries", "one.csv")
    small.penstock("load", "orders", "two.csv")
    server = serve(small)
    for n, (value, code) in enumerate([("DE", "DE"), ('"42"', "42"), ("' OR ''='", "' OR ''='")]):
        token = create_token(small, f"t{n}", "shop", "--set", f"code={value}", "--set", "ns=[1,3]")
        client = Client(server, f"t{n}", token)
        assert client.rows("SELECT code FROM countries") == [[code]]
        assert client.rows("SELECT sum(n) FROM orders") == [[4]]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (("create", "raw", "--role", "raw"), "raw"),
        (("create", "new", "--role", "nope"), "nope"),
        (("create", "new", "--role", "customer"), "publisher"),
        (("revoke", "nope"), "nope"),
    ],
    ids=str,
)
def test_a_wrong_token_command_fails(server, clients, arguments, named):
    done = server.project.attempt("token", *arguments)
    assert (done.returncode, done.stdout) == (1, b"")
    assert named in done.stderr.decode()


@pytest.mark.parametrize(
    ("role", "named"),
    [
        ('read = ["ordrs"]', "ordrs"),
        ('write = ["nope.*"]', "nope"),
        ('reed = ["orders"]', "reed"),
        ('read = ["orders"]\nclass = "urgent"', "urgent"),
        ('read = ["orders"]\nfilters = { orders = "nope = 1" }', "nope"),
        ('read = ["orders"]\nfilters = { orders = "n IN (SELECT 1)" }', "subquer"),
        ('admin = ["orders"]\nfilters = { orders = "n = 1" }', "admin"),
    ],
)
def test_a_wrong_role_fails_the_plan(small, role, named):
    small.append("penstock.toml", f"[roles.wrong]\n{role}\n")
    done = small.attempt("plan")
    assert done.returncode == 1
    assert named in done.stderr.decode()


@pytest.mark.parametrize("listener", ["--postgres", "--flight"])
def test_only_loopback_is_served_without_a_token_or_roles(project, listener):
    # Should the guard fail, the missing certificate still stops the server before it binds.
    project.define(SQL, tls_certificate="missing.crt", tls_key="missing.key")
    done = project.attempt("serve", *ANY_PORT, listener, "0.0.0.0:0")
    assert done.returncode == 1
    assert b"needs a token" in done.stderr
