"""Who may call the server, and what stops it from starting."""

import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from server import ANY_PORT

SQL = "CREATE TABLE events (n BIGINT);"
TOKEN = "made-up-for-this-test"
TLS = {"tls_certificate": "server.crt", "tls_key": "server.key"}


@pytest.fixture(scope="module")
def server(new_project, serve_for_module):
    project = new_project()
    project.define(SQL)
    return serve_for_module(project)


def refusal(project, address=ANY_PORT):
    done = project.attempt("serve", *address)
    assert done.returncode == 1
    assert b"listening" not in done.stderr
    return done.stderr.decode()


def write_certificate(project, stem):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=test")
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=1))
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), True)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    project.write(f"{stem}.crt", certificate.public_bytes(pem).decode())
    project.write(f"{stem}.key", secret.decode())


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0"])
def test_only_loopback_is_served_without_a_token(project, address):
    # Should the guard fail, the missing certificate still stops the server before it binds.
    project.define(SQL, **TLS)
    assert "needs a token" in refusal(project, ("--http", address))


def test_a_token_whose_variable_is_unset_or_empty_stops_start_up(project, monkeypatch):
    project.define(SQL, token="${TEST_TOKEN}")
    monkeypatch.delenv("TEST_TOKEN", raising=False)
    assert "TEST_TOKEN is not set" in refusal(project)
    monkeypatch.setenv("TEST_TOKEN", "")
    assert "not empty" in refusal(project)


def test_a_token_guards_all_but_the_public_paths(project, serve, monkeypatch):
    project.define(SQL, token="${TEST_TOKEN}")
    monkeypatch.setenv("TEST_TOKEN", TOKEN)
    server = serve(project)
    monkeypatch.delenv("TEST_TOKEN")
    wrong = ["Bearer", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", f"Basic {TOKEN}", TOKEN]
    for headers in [{}, *({"Authorization": it} for it in wrong)]:
        assert server.send("events", [{"n": 1}], headers).failure() == (401, "unauthorized")
        assert server.ask("SELECT 1", headers).failure() == (401, "unauthorized")
        assert server.get("/metrics", headers).failure() == (401, "unauthorized")
    assert server.get("/healthz").status == server.get("/openapi.json").status == 200
    assert server.get("/readyz").status in (200, 503)

    server.token = TOKEN
    assert server.send("events", [{"n": 2}], {"Host": "proxy.test"}).counts() == (1, 0, 0)
    assert server.ask("SELECT 1", {"Origin": "https://other.test"}).failure() == (403, "forbidden")
    assert server.rows("SELECT n FROM events") == [[2]]
    assert project.jsonl("SELECT n FROM events") == [{"n": 2}]
    assert TOKEN not in server.log()


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.test"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Host": "other.test"},
        {"Host": "localhost.other.test"},
        {"Host": "127.0.0.1.other.test"},
        {"Host": "other.test", "Origin": "http://other.test", "Sec-Fetch-Site": "same-origin"},
    ],
    ids=str,
)
def test_the_pages_of_other_sites_are_refused(server, headers):
    assert server.send("events", [{"n": 1}], headers).failure() == (403, "forbidden")
    assert server.ask("SELECT 1", headers).failure() == (403, "forbidden")
    assert server.get("/metrics", headers).failure() == (403, "forbidden")
    assert server.value("SELECT count(*) FROM events") == 0


def test_the_same_site_is_let_in(server):
    for headers in [
        {"Origin": server.url},
        {"Origin": server.url, "Sec-Fetch-Site": "same-origin"},
        {"Sec-Fetch-Site": "none"},
        {"Host": f"localhost:{server.address[1]}"},
        {"Host": "[::1]"},
    ]:
        assert server.ask("SELECT 1", headers).status == 200, headers


def test_tls(project, serve):
    write_certificate(project, "server")
    project.define(SQL, **TLS)
    trusting = ssl.create_default_context(cafile=project.folder / "server.crt")
    server = serve(project)
    assert server.url.startswith("https://")
    with server.begin("/v1/sql", 0) as in_the_clear:
        assert not in_the_clear.recv(4).startswith(b"HTTP")
    server.tls = trusting
    assert server.send("events", [{"n": 1}]).counts() == (1, 0, 0)
    assert server.rows("SELECT n FROM events") == [[1]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (TLS | {"tls_certificate": "missing.crt"}, "missing.crt"),
        (TLS | {"tls_certificate": "server.key"}, "holds no certificate"),
        (TLS | {"tls_certificate": "damaged.crt"}, "cannot be used"),
        (TLS | {"tls_key": "server.crt"}, "holds no unencrypted private key"),
        (TLS | {"tls_key": "other.key"}, "cannot be used"),
        ({"tls_key": "server.key"}, "must be set together"),
    ],
)
def test_a_bad_certificate_stops_start_up(project, settings, message):
    write_certificate(project, "server")
    write_certificate(project, "other")
    project.write("damaged.crt", "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n")
    project.define(SQL, **settings)
    assert message in refusal(project)


def test_a_project_has_one_server(server):
    refusal(server.project)
    assert server.project.jsonl("SELECT count(*) AS n FROM events") == [{"n": 0}]
    assert b'"is_served": true' in server.project.penstock("status", "--format", "json")


def test_unknown_paths_and_methods(server):
    assert server.get("/v2/sql").failure() == (404, "not_found")
    assert server.get("/v1/sql").failure() == (405, "wrong_method")
