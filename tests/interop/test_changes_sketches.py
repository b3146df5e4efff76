"""Sketches are those of Apache DataSketches: its library reads them, and they read its own."""

import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasketches import hll_sketch, hll_union, tgt_hll_type
from readers import READERS

VALUES = {
    "whole": lambda n: (n - 50) * 1_000_003,
    "small": lambda n: n - 50,
    "word": lambda n: f"é{n}" + "x" * (n % 40),
    "fraction": lambda n: (n - 50) / 7,
}
# The library keeps a list, then a set, and then registers.
SIZES = [5, 200, 8000]
SQL = f"""
CREATE TABLE t (size INT, whole BIGINT, small INT, word TEXT, fraction DOUBLE)
WITH (files = 'a.parquet');
CREATE MATERIALIZED VIEW sketches AS
SELECT size, {", ".join(f"hll_sketch_agg({name}) AS {name}" for name in VALUES)} FROM t GROUP BY 1;
"""


def sketch(values, precision=12, kind=tgt_hll_type.HLL_4):
    built = hll_sketch(precision, kind)
    for value in values:
        built.update(value)
    return built


def merged(*sketches):
    union = hll_union(12)
    for it in sketches:
        union.update(it)
    return union.get_result(tgt_hll_type.HLL_8)


def contents(it):
    """Its coupons or registers. Estimates will not do, as they depend on the order of values."""
    data = merged(it).serialize_compact()
    # The first byte is the length of the preamble in words, which is 10 before registers.
    body = data[4 * data[0] :]
    return body if data[0] == 10 else sorted(body[at : at + 4] for at in range(0, len(body), 4))


@pytest.fixture(scope="module")
def lake(new_project):
    project = new_project()
    project.define(SQL)
    rows = [
        {"size": size} | {name: value(n % size) for name, value in VALUES.items()}
        for size in SIZES
        for n in range(size + 100)
    ]
    rows += [{"size": size} for size in SIZES]
    pq.write_table(pa.Table.from_pylist(rows), project.folder / "a.parquet")
    project.penstock("run")
    return project


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("column", VALUES)
def test_a_stored_sketch_is_what_the_library_builds(lake, column, size):
    (row,) = (
        it for it in READERS["kernel"](lake.table("sketches")).to_pylist() if it["size"] == size
    )
    ours = hll_sketch.deserialize(row[column])
    assert ours.lg_config_k == 12
    assert contents(ours) == contents(sketch(map(VALUES[column], range(size))))
    assert ours.get_estimate() == pytest.approx(size, rel=0.05)

    more = sketch(map(VALUES[column], range(size // 2, 2 * size)))
    whole = sketch(map(VALUES[column], range(2 * size)))
    assert contents(merged(ours, more)) == contents(whole)


@pytest.mark.parametrize("kind", [tgt_hll_type.HLL_4, tgt_hll_type.HLL_6, tgt_hll_type.HLL_8])
def test_the_sketches_of_the_library_merge_with_ours(lake, kind):
    theirs = [sketch(map(VALUES["word"], range(n // 2, 2 * n)), kind=kind) for n in SIZES]
    columns = {
        "size": SIZES * 2,
        "form": ["compact"] * 3 + ["updatable"] * 3,
        "word": [it.serialize_compact() for it in theirs]
        + [it.serialize_updatable() for it in theirs],
    }
    pq.write_table(pa.table(columns), lake.folder / "theirs.parquet")
    found = lake.sql("""
        SELECT size, hll_union_agg(word) AS users, hll_sketch_estimate(hll_union_agg(word)) AS n
        FROM (SELECT size, form, word FROM 'theirs.parquet' UNION ALL
              SELECT size, unnest(['compact', 'updatable']), word FROM sketches)
        GROUP BY size, form""")
    assert found.num_rows == 6
    for row in found.to_pylist():
        whole = sketch(map(VALUES["word"], range(2 * row["size"])))
        assert contents(hll_sketch.deserialize(row["users"])) == contents(whole)
        assert row["n"] == pytest.approx(2 * row["size"], rel=0.05)


@pytest.mark.parametrize(
    ("literals", "values"),
    [
        ("0.0, -0.0, 'NaN'::DOUBLE, '-inf'::DOUBLE", [0.0, -0.0, math.nan, -math.inf]),
        ("-9223372036854775808, 9223372036854775807, 0", [-(2**63), 2**63 - 1, 0]),
        ("'a', ''", ["a", ""]),
        ("NULL::TEXT", []),
    ],
    ids=["floats", "integers", "empty text", "no values"],
)
def test_awkward_values(lake, literals, values):
    (row,) = lake.sql(
        f"SELECT hll_sketch_agg(v) AS s FROM (SELECT unnest([{literals}]) AS v)"
    ).to_pylist()
    assert contents(hll_sketch.deserialize(row["s"])) == contents(sketch(values))


@pytest.mark.parametrize("precision", [4, 10, 16])
def test_another_precision(lake, precision):
    query = f"SELECT hll_sketch_agg(whole, {precision}) AS s FROM t WHERE size = 8000"
    ours = hll_sketch.deserialize(lake.sql(query)["s"][0].as_py())
    assert ours.lg_config_k == precision
    assert contents(ours) == contents(sketch(map(VALUES["whole"], range(8000)), precision))
