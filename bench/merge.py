"""Merges a Parquet file of changes into a Delta table, and prints the seconds and peak megabytes.

It is a process of its own so that its memory can be measured. Its start-up is not timed.
"""

import os
import sys
import time

import pyarrow.parquet as pq
from deltalake import DeltaTable

from bench import meters


def merge(table: str, file: str) -> None:
    changes = pq.read_table(file)
    values = {name: f"s.{name}" for name in changes.column_names if name != "_op"}
    (
        DeltaTable(table)
        .merge(changes, "t.id = s.id", source_alias="s", target_alias="t")
        .when_matched_delete("s._op = 'delete'")
        .when_matched_update({name: it for name, it in values.items() if name != "id"})
        .when_not_matched_insert(values, "s._op <> 'delete'")
        .execute()
    )


if __name__ == "__main__":
    start = time.perf_counter()
    merge(*sys.argv[1:])
    print(time.perf_counter() - start, meters.peak_megabytes(os.getpid()))
