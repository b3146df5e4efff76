"""What is measured of audits, script steps, rollback, schema changes, replay and sketches."""

import json
import time
from datetime import UTC, datetime
from statistics import median

from bench import backfills, check, data, duck
from bench.example import view
from bench.harness import Bench
from bench.report import Result, medians

ROLLUP = """
    SELECT date_trunc('hour', ts) AS hour, publisher_id, count(*) AS auctions,
           sum(bid_count) AS bid_count, max(latency_ms) AS latency_ms
    FROM auctions GROUP BY 1, 2"""
ROWS = """
    SELECT ts, auction_id, publisher_id, country, device, user_id, bid_count, latency_ms
    FROM auctions WHERE consent"""
SCRIPT_BYTES = 10e9
SCRIPT_LIMIT_MEGABYTES = 2**30 / 1e6
# Four standard errors of a sketch of the default precision.
SKETCH_TOLERANCE_PERCENT = 6.5


def audits(bench: Bench) -> list[Result]:
    # `min_rows` fails an empty hour, so the hours after the last auction are kept from closing.
    wait = round((datetime.now(UTC) - backfills.END).total_seconds()) - 1
    loaded = bench.loaded(backfills.month(bench).only("auctions").waiting("auctions", wait))
    with bench.duckdb() as db:
        check.attach(db, loaded.folder, "auctions")
        closed = f"(FROM auctions WHERE ts < '{backfills.END.isoformat()}')"
        expected = {
            query: check.Digest.of(db, query.replace("FROM auctions", f"FROM {closed}"))
            for query in [ROLLUP, ROWS]
        }

        def refresh(query: str, options: str) -> float:
            project = bench.copy(loaded).folder
            loaded.write_sql(project, view("audited", query, options))
            seconds = bench.penstock.measure(project, "run").seconds
            expected[query].check(db, project, "audited")
            return seconds

        def run(case: str, query: str, key: str, condition: str) -> list[Result]:
            # The first refresh after other work is the slowest, so it is not the baseline.
            refresh(query, "")
            plain = {"no audit": refresh(query, "")}
            options = {
                "check": f"check = 'bid_count + latency_ms > 0 AND {condition}'",
                "unique": f"unique = '{key}'",
                "min_rows": "min_rows = 1",
            }
            return [
                Result(f"{case} with `{audit}`", refresh(query, option), plain)
                for audit, option in options.items()
            ]

        return medians(
            [
                run("rollup", ROLLUP, "publisher_id", "auctions > 0")
                + run("row-level view", ROWS, "auction_id", "length(auction_id) > 3")
                for _ in range(bench.runs)
            ]
        )


def script(bench: Bench) -> list[Result]:
    """The input is so small that it is one slice, and every byte passes through one `cat`."""
    auctions = min(bench.rows, 20_000)
    loaded = bench.loaded(bench.example("adtech", auctions).only("auctions"))
    columns = ", ".join(loaded.tables["auctions"].columns)
    once = f"SELECT {columns}, repeat(auction_id, 48) AS padding FROM auctions"
    size = len(bench.penstock.output(loaded.folder, "sql", "--format", "jsonl", once).encode())
    copies = max(round(SCRIPT_BYTES * bench.scale / size), 1)
    query = f"{once} CROSS JOIN range({copies})"
    with bench.duckdb() as db:
        check.attach(db, loaded.folder, "auctions")
        expected = check.Digest.of(db, once).times(copies)

        def pipe(form: str) -> tuple[float, float]:
            project = bench.copy(loaded).folder
            loaded.write_sql(project, view("piped", query, f"command = 'cat', format = '{form}'"))
            usage = bench.penstock.measure(project, "run")
            expected.check(db, project, "piped")
            return usage.seconds, usage.peak_bytes / 1e6

        def run() -> list[Result]:
            (lines, lines_peak), (arrow, arrow_peak) = pipe("json"), pipe("arrow")
            case = f"`cat` step, {size * copies / 1e9:.3g} GB of JSON lines"
            same, limit = "`cat` step, the same rows as Arrow", {"limit": SCRIPT_LIMIT_MEGABYTES}
            rates = {"JSON lines": expected.rows / lines}
            return [
                Result(case, lines),
                Result(same, arrow, {"JSON lines": lines}),
                Result(f"{case}: peak memory", lines_peak, limit, "MB"),
                Result(f"{same}: peak memory", arrow_peak, limit, "MB"),
                Result(f"{same}: rows", expected.rows / arrow, rates, "/s"),
            ]

        return medians([run() for _ in range(bench.runs)])


def rollback(bench: Bench) -> list[Result]:
    loaded = bench.loaded(backfills.month(bench).only("auctions"))
    wrong = ROWS.replace("WHERE consent", "WHERE bid_count > 0")
    with bench.duckdb() as db:
        check.attach(db, loaded.folder, "auctions")
        before, after = check.Digest.of(db, ROWS), check.Digest.of(db, wrong)
        loaded.write_sql(loaded.folder, view("consented", ROWS))
        bench.penstock.output(loaded.folder, "run")

        def run() -> list[Result]:
            project = bench.copy(loaded).folder
            loaded.write_sql(project, view("consented", wrong))
            rebuild = bench.penstock.measure(project, "run").seconds
            after.check(db, project, "consented")
            seconds = bench.penstock.measure(project, "rollback", "consented").seconds
            before.check(db, project, "consented")
            return [
                Result("rollback of 30 days of a row-level view", seconds, {"rebuild": rebuild})
            ]

        return medians([run() for _ in range(bench.runs)])


def add_column(bench: Bench) -> list[Result]:
    whole = bench.example("adtech").only("auctions")
    lacking = whole.edited("auctions", "    dsp_id        BIGINT,\n", "")
    data.warm(whole)
    with bench.duckdb() as db:
        expected = check.Digest.of(db, duck.scan(whole.tables["auctions"]))

        def run() -> list[Result]:
            project, load = bench.first_run(lacking)
            whole.write_sql(project.folder)
            seconds = bench.penstock.measure(project.folder, "run").seconds
            expected.check(db, project.folder, "auctions")
            return [Result("new column filled from `_extra`", seconds, {"the load": load.seconds})]

        return medians([run() for _ in range(bench.runs)])


def replay(bench: Bench) -> list[Result]:
    whole = bench.example("adtech").only("auctions")
    # A quarter of the auctions have 9 to 11 bids.
    strict = whole.edited(
        "auctions", "bid_count     BIGINT", "bid_count BIGINT CHECK (bid_count < 9)"
    )
    data.warm(whole)
    with bench.duckdb() as db:
        expected = check.Digest.of(db, duck.scan(whole.tables["auctions"]))

        def run() -> list[Result]:
            project, load = bench.first_run(strict)
            rejects = expected.rows - bench.penstock.row_counts(project.folder)["auctions"]
            whole.write_sql(project.folder)
            seconds = bench.penstock.measure(project.folder, "replay", "auctions").seconds
            expected.check(db, project.folder, "auctions")
            left = check.stored(project.folder, "auctions_rejected").file_uris()
            check.equal("the files of rejects after the replay", left, [])
            loading = {"the load": expected.rows / load.seconds}
            return [
                Result(f"replay of {rejects:,} rejects", seconds),
                Result("replay: records", rejects / seconds, loading, "/s"),
            ]

        return medians([run() for _ in range(bench.runs)])


def sketches(bench: Bench) -> list[Result]:
    project = bench.loaded(bench.example("adtech").only("auctions")).folder
    users = "SELECT country, {} AS users FROM auctions GROUP BY 1"
    ours = users.format("hll_sketch_estimate(hll_sketch_agg(user_id))")
    with bench.duckdb() as db:
        check.attach(db, project, "auctions")
        exact = dict(db.execute(users.format("count(DISTINCT user_id)")).fetchall())
        penstock, duckdb = [], []
        for _ in range(bench.runs):
            penstock.append(bench.penstock.measure(project, "sql", ours).seconds)
            start = time.perf_counter()
            theirs = dict(db.execute(users.format("approx_count_distinct(user_id)")).fetchall())
            duckdb.append(time.perf_counter() - start)
    rows = map(json.loads, bench.penstock.output(project, "sql", "--format", "jsonl", ours).split())
    found = {row["country"]: row["users"] for row in rows}
    check.equal("the countries", sorted(found), sorted(exact))
    error, their_error = (
        max(abs(estimates[key] / count - 1) * 100 for key, count in exact.items())
        for estimates in [found, theirs]
    )
    if error > SKETCH_TOLERANCE_PERCENT:
        raise check.Disagreement(f"the sketches count {found} users, and there are {exact}")
    case = "distinct users by country, sketched"
    return [
        Result(case, median(penstock), {"DuckDB": median(duckdb)}),
        Result(f"{case}: worst error", error, {"DuckDB": their_error}, "%"),
    ]


CASES = {
    "audits": audits,
    "script": script,
    "rollback": rollback,
    "add-column": add_column,
    "replay": replay,
    "sketches": sketches,
}
