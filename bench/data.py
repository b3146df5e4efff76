"""Makes the input files, keeps them between invocations, and brings them into the page cache."""

import gzip
import hashlib
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

from bench import duck
from bench.example import Example, Table
from bench.penstock import Penstock


def generate(penstock: Penstock, work: Path, name: str, rows: int, days: int = 1) -> Example:
    folder = work / (f"{name}-{rows}" if days == 1 else f"{name}-{rows}-{days}-days")
    # Written last, so that half-made data is made again.
    stamp = folder / "generator.sha256"
    generator = _fingerprint(penstock, name)
    if not stamp.exists() or stamp.read_text() != generator:
        shutil.rmtree(folder, ignore_errors=True)
        penstock.demo(folder, name, rows, days)
        stamp.write_text(generator)
    return Example.read(folder)


def built(penstock: Penstock, work: Path, name: str, rows: int) -> Path:
    """A project that has been run. Its JSON is deleted, which leaves the rows in the lake."""
    folder = work / f"{name}-{rows}-built"
    stamp = folder / "generator.sha256"
    generator = _fingerprint(penstock, name)
    if not stamp.exists() or stamp.read_text() != generator:
        shutil.rmtree(folder, ignore_errors=True)
        penstock.demo(folder, name, rows)
        penstock.output(folder, "run")
        for file in folder.glob("data/*.jsonl"):
            file.unlink()
        stamp.write_text(generator)
    return folder


def _fingerprint(penstock: Penstock, name: str) -> str:
    """Tells whether another build would write other SQL or data, from a small sample."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / name
        penstock.demo(folder, name, 100)
        files = sorted([*folder.glob("*.sql"), *folder.glob("data/*")])
        return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def auctions_as(adtech: Example, extension: str) -> Example:
    """The auctions alone, as `csv` or `jsonl.gz`."""
    table = adtech.tables["auctions"]
    file = adtech.folder / f"auctions.{extension}"
    if not file.exists():
        unfinished = adtech.folder / "unfinished"
        (_write_csv if extension == "csv" else _write_gzip)(table, unfinished)
        unfinished.rename(file)
    statement = table.statement.replace("*.jsonl", f"*.{extension}")
    return Example(adtech.folder, {table.name: replace(table, file=file, statement=statement)}, {})


def _write_csv(table: Table, target: Path) -> None:
    with duck.connect() as db:
        db.execute("SET preserve_insertion_order = true")
        db.execute(f"COPY ({duck.scan(table)}) TO {duck.quote(target)} (FORMAT csv)")


def _write_gzip(table: Table, target: Path) -> None:
    with table.file.open("rb") as source, gzip.open(target, "wb", compresslevel=6) as packed:
        shutil.copyfileobj(source, packed)


def first_lines(table: Table, count: int, folder: Path) -> Table:
    """The table with a shorter file, in this folder."""
    file = folder / table.file.name
    with table.file.open("rb") as source, file.open("wb") as target:
        target.writelines(islice(source, count))
    return replace(table, file=file)


def endless_lines(table: Table) -> Iterator[bytes]:
    while True:
        with table.file.open("rb") as file:
            yield from file


def happening_now(lines: Iterator[bytes], count: int) -> bytes:
    """The next JSON lines, with the present as their `ts`."""
    now = f'"ts":"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"'
    return re.sub(rb'"ts":"[^"]*"', now.encode(), b"".join(islice(lines, count)))


def warm(example: Example) -> None:
    for table in example.tables.values():
        with table.file.open("rb", buffering=0) as file:
            while file.read(1 << 20):
                pass
