"""psql, SQLAlchemy and pandas see what they see in a PostgreSQL with the same tables."""

import subprocess
from contextlib import contextmanager

import pandas as pd
import pytest
import sqlalchemy as sa
from wire import ROWS, comparable, connect, serve_typed, twin_address, url

from bench.database import program

RELATIONS = [(None, "typed"), *(("shop", it) for it in ("orders", "rates", "large", "hourly"))]


@pytest.fixture(scope="module")
def ours(new_project, serve_for_module):
    return serve_typed(new_project(), serve_for_module).postgres


@pytest.fixture(scope="module")
def theirs():
    with twin_address() as address:
        yield address


@contextmanager
def engine_for(address):
    engine = sa.create_engine(url(address).replace("postgresql", "postgresql+psycopg"))
    yield engine
    engine.dispose()


@pytest.fixture(scope="module")
def engine(ours):
    with engine_for(ours) as it:
        yield it


@pytest.fixture(scope="module")
def twin_engine(theirs):
    with engine_for(theirs) as it:
        yield it


def psql(address, command):
    arguments = [program("psql"), "--no-psqlrc", "--no-align", "-c", command, url(address)]
    done = subprocess.run(arguments, capture_output=True, encoding="utf-8", timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize(
    "command",
    [
        r"\d",
        r"\dt",
        r"\dt shop.*",
        r"\dv shop.*",
        r"\di shop.*",
        r"\dn shop",
        r"\l penstock",
        r"\d typed",
        r"\d shop.*r*s",
        r"\d shop.large",
        r"\d shop.hourly*",
        r"\d+ shop.orders",
        r"\d+ shop.rates",
        r"\df",
        r"\dT",
        "SELECT id, note, price, instant, note_list FROM typed ORDER BY id",
    ],
)
def test_psql_shows_the_same(ours, theirs, command):
    assert psql(ours, command) == psql(theirs, command)


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        (r"\l", "penstock|"),
        (r"\l+", "penstock|"),
        (r"\dn", "public|"),
        (r"\dn+", "shop|"),
        (r"\d+", "public|typed|table|"),
        (r"\dt+ shop.*", "|Paid orders\n"),
        (r"\dv+ shop.*", "|Over 100\n"),
        (r"\d+ shop.large", "amount > 100"),
        (r"\d system.queries", "started_at|timestamp with time zone|"),
        (r"\du", "penstock|"),
        (r"\dp", "public|typed|table|"),
        (r"\dx", "(0 rows)"),
    ],
)
def test_psql_shows(ours, command, shown):
    assert shown in psql(ours, command)


@pytest.mark.parametrize(
    "sql",
    [
        "table_catalog, table_name, table_type FROM information_schema.tables"
        " WHERE table_schema = 'shop' ORDER BY 2",
        "table_name, column_name, ordinal_position, is_nullable, data_type, udt_name,"
        " numeric_precision, numeric_scale FROM information_schema.columns"
        " WHERE table_schema IN ('public', 'shop') ORDER BY 1, 3",
        "schema_name FROM information_schema.schemata WHERE schema_name LIKE 'sh%'",
        "table_name FROM information_schema.views WHERE table_schema = 'shop' ORDER BY 1",
        "k.table_name, column_name, ordinal_position FROM information_schema.table_constraints c"
        " JOIN information_schema.key_column_usage k USING (constraint_schema, constraint_name)"
        " WHERE constraint_type = 'PRIMARY KEY' AND c.table_schema = 'shop' ORDER BY 3",
        "schemaname, count(*) FROM pg_tables WHERE schemaname = 'shop' GROUP BY 1",
        "obj_description('shop.orders'::regclass), col_description('shop.orders'::regclass, 3)",
    ],
)
def test_the_catalog_says_the_same(ours, theirs, sql):
    with connect(ours) as one, connect(theirs) as other:
        assert one.execute(f"SELECT {sql}").fetchall() == other.execute(f"SELECT {sql}").fetchall()


@pytest.mark.parametrize(
    "grain",
    [
        "DATE_TRUNC('WEEK', instant)",
        "DATE_TRUNC('QUARTER', day)",
        "DATE_TRUNC('HOUR', instant)"
        " + INTERVAL '15 MINUTES' * FLOOR(EXTRACT(MINUTE FROM instant) / 15)",
    ],
)
@pytest.mark.parametrize(
    "since",
    [
        "instant >= TO_TIMESTAMP('2026-07-01 09:30:00.000001', 'YYYY-MM-DD HH24:MI:SS.US')",
        "day >= TO_DATE('1969-12-31', 'YYYY-MM-DD')",
    ],
)
def test_the_time_series_that_superset_asks_for(ours, theirs, grain, since):
    sql = f"""SELECT {grain} AS instant, COUNT(*) AS count FROM public.typed
        WHERE {since} AND id < 1 GROUP BY {grain} ORDER BY count DESC LIMIT 1000"""
    with connect(ours) as one, connect(theirs) as other:
        assert one.execute(sql).fetchall() == other.execute(sql).fetchall() != []


def test_sqlalchemy_lists(engine):
    inspector = sa.inspect(engine)
    assert inspector.default_schema_name == "public"
    assert sorted(inspector.get_schema_names()) == [
        "information_schema",
        "public",
        "shop",
        "system",
    ]
    assert inspector.get_table_names() == ["typed"]
    assert sorted(inspector.get_table_names("shop")) == ["hourly", "orders", "rates"]
    assert sorted(inspector.get_view_names("shop")) == ["hourly_live", "large"]
    assert inspector.get_materialized_view_names("shop") == []
    assert inspector.get_sequence_names() == inspector.get_temp_table_names() == []
    assert "amount > 100" in inspector.get_view_definition("large", "shop")
    assert inspector.has_schema("shop")
    assert inspector.has_table("orders", "shop")
    assert not inspector.has_table("orders")


@pytest.mark.parametrize(
    "aspect",
    [
        "columns",
        "pk_constraint",
        "table_comment",
        "foreign_keys",
        "indexes",
        "unique_constraints",
        "check_constraints",
    ],
)
def test_sqlalchemy_reflects_the_same(engine, twin_engine, aspect):
    ours, theirs = (getattr(sa.inspect(it), f"get_{aspect}") for it in (engine, twin_engine))
    for schema, name in RELATIONS:
        assert repr(ours(name, schema)) == repr(theirs(name, schema))


def test_sqlalchemy_queries_what_it_reflected(engine):
    tables = sa.MetaData()
    tables.reflect(engine, views=True)
    tables.reflect(engine, "shop", views=True)
    assert len(tables.tables) == 6
    typed = tables.tables["typed"]
    with engine.connect() as connection:
        rows = connection.execute(typed.select().order_by(typed.c.id)).all()
        assert comparable([tuple(it) for it in rows]) == comparable([[*it.values()] for it in ROWS])
        chosen = [typed.c[it] == ROWS[0][it] for it in ("big", "price", "note", "day", "instant")]
        query = sa.select(typed.c.id).where(typed.c.id.in_([0, 1]), *chosen).limit(5)
        assert connection.execution_options(stream_results=True).scalars(query).all() == [0]


def test_pandas(engine, twin_engine):
    for read in [
        lambda it: pd.read_sql_table("typed", it),
        lambda it: pd.read_sql("SELECT * FROM typed WHERE id < %(n)s", it, params={"n": 7}),
        lambda it: pd.concat(
            pd.read_sql("SELECT id, note FROM typed ORDER BY id", it, chunksize=3)
        ),
    ]:
        ours, theirs = (read(it).set_index("id").sort_index() for it in (engine, twin_engine))
        assert ours.dtypes.equals(theirs.dtypes)
        assert ours.to_csv() == theirs.to_csv()
