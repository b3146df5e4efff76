"""A table of orders and random changes to it, as Parquet files kept between invocations."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from bench import duck

DEFINITION = """CREATE TABLE orders (
    id          BIGINT PRIMARY KEY,
    customer_id BIGINT,
    status      TEXT,
    quantity    INTEGER,
    total       DECIMAL(12, 2),
    address     TEXT,
    created_at  TIMESTAMP,
    updated_at  TIMESTAMP
);
"""
VALUES = ["customer_id", "status", "quantity", "total", "address", "created_at", "updated_at"]
COLUMNS = ", ".join(["id", *VALUES])
# With one hash alone, the draws for different purposes would be correlated.
DRAW = "CREATE MACRO draw(id, purpose) AS hash(hash(id, purpose))"


@dataclass(frozen=True)
class Orders:
    rows: int
    # In the order of their keys.
    initial: Path
    # One for each tenth key, in random order: 80% updates, 10% inserts and 10% deletes.
    changes: Path

    def first_changes(self, count: int) -> str:
        numbered = f"read_parquet({duck.quote(self.changes)}, file_row_number = true)"
        return f"SELECT {COLUMNS}, _op FROM {numbered} WHERE file_row_number < {count}"

    def after(self, count: int) -> str:
        """A query for the table as it should be after the first so many changes."""
        return f"""
            WITH changes AS ({self.first_changes(count)})
            SELECT {COLUMNS} FROM {duck.quote(self.initial)} ANTI JOIN changes USING (id)
            UNION ALL SELECT {COLUMNS} FROM changes WHERE _op <> 'delete'"""


def generate(work: Path, rows: int) -> Orders:
    initial = f"SELECT {_row('0')} FROM range({rows}) keys(id)"
    count, inserts = rows // 10, rows // 100
    kept = ", ".join(f"if(_op = 'delete', NULL, {it}) AS {it}" for it in VALUES)
    # A key changes only once, as MERGE demands.
    changes = f"""
        WITH hit AS (FROM range({rows}) keys(id) ORDER BY draw(id, 'hit') LIMIT {count - inserts}),
        keys AS (
            SELECT id, if(draw(id, 'op') % 9 = 0, 'delete', 'update') AS _op FROM hit
            UNION ALL SELECT range, 'insert' FROM range({rows}, {rows + inserts}))
        SELECT id, {kept}, _op FROM (SELECT {_row("1")}, _op FROM keys)
        ORDER BY draw(id, 'arrival')"""
    return Orders(rows, _kept(work, initial), _kept(work, changes))


def _row(version: str) -> str:
    """Later versions of an order differ in their status, quantity, total and time of update."""
    created = "TIMESTAMPTZ '2026-01-01 00:00:00Z' + to_milliseconds(id * 2000 + hash(id) % 2000)"
    statuses = "['placed', 'paid', 'packed', 'shipped', 'delivered', 'returned']"
    streets = "['Mill Lane', 'High Street', 'Station Road', 'Park Avenue', 'Harbour Way']"
    return f"""
        id, (draw(id, 'customer') % 1000000)::BIGINT AS customer_id,
        {statuses}[1 + (draw(id, '{version}status') % 6)::INT] AS status,
        (1 + draw(id, '{version}quantity') % 9)::INTEGER AS quantity,
        ((draw(id, '{version}total') % 100000)::INT * 0.01)::DECIMAL(12, 2) AS total,
        concat(draw(id, 'house') % 300, ' ', {streets}[1 + (draw(id, 'street') % 5)::INT],
               ', ', 10000 + draw(id, 'postcode') % 90000) AS address,
        {created} AS created_at,
        created_at + to_seconds({version} * 86400 + draw(id, 'update') % 86400) AS updated_at"""


def _kept(work: Path, query: str) -> Path:
    """Named after its query, so that a changed recipe makes a new file."""
    file = work / f"orders-{hashlib.sha256((DRAW + query).encode()).hexdigest()[:12]}.parquet"
    if not file.exists():
        unfinished = file.with_suffix(".unfinished")
        with duck.connect() as db:
            db.execute("SET preserve_insertion_order = true")
            db.execute(DRAW)
            db.execute(f"COPY ({query}) TO {duck.quote(unfinished)} (FORMAT parquet)")
        unfinished.rename(file)
    return file
