"""Times Penstock beside its peers, checks that they agree, and prints the medians as Markdown."""

import argparse
import sys
import tempfile
from pathlib import Path

from bench import agent, producer, report, rsyslog
from bench.cases import (
    CAPTURING,
    CASES,
    COLLECTING,
    NEED_AGENT,
    NEED_PRODUCER,
    NEED_RSYSLOG,
    OPT_IN,
    QUERYING,
)
from bench.check import Disagreement
from bench.database import DatabaseError
from bench.debezium import DebeziumError
from bench.harness import Bench
from bench.penstock import Penstock
from bench.server import ServerError


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def factor(text: str) -> float:
    if not 0.01 <= float(text) <= 100:
        raise argparse.ArgumentTypeError("must be from 0.01 to 100")
    return float(text)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--penstock", type=Path, required=True, help="a release build")
    parser.add_argument("--rows", type=positive, default=4_000_000, help="default: %(default)s")
    parser.add_argument("--runs", type=positive, default=3, help="default: %(default)s")
    parser.add_argument(
        "--scale",
        type=factor,
        default=1.0,
        help="multiplies the seconds, open rows and commits of the server's cases, the bytes of "
        "`script`, the views of `plan`, the seconds of the agent's and relay's cases, and "
        "every size of those of --capturing and --querying (default: 1)",
    )
    chosen = parser.add_mutually_exclusive_group()
    chosen.add_argument(
        "--only",
        nargs="+",
        choices=CASES,
        default=[name for name in CASES if name not in OPT_IN],
        metavar="NAME",
        help=f"any of {', '.join(CASES)} (default: all but {', '.join(OPT_IN)})",
    )
    chosen.add_argument(
        "--collecting",
        dest="only",
        action="store_const",
        const=list(COLLECTING),
        help="the cases of the agent, the relay, Kafka and Avro",
    )
    chosen.add_argument(
        "--capturing",
        dest="only",
        action="store_const",
        const=list(CAPTURING),
        help=f"the cases of keyed tables and PostgreSQL: {', '.join(CAPTURING)}",
    )
    chosen.add_argument(
        "--querying",
        dest="only",
        action="store_const",
        const=list(QUERYING),
        help=f"the cases of Postgres wire, Flight SQL, classes and sinks: {', '.join(QUERYING)}",
    )
    parser.add_argument(
        "--work",
        type=Path,
        default=Path(tempfile.gettempdir()) / "penstock-bench",
        help="a folder on a real disk, where generated data is kept (default: %(default)s)",
    )
    options = parser.parse_args()
    if not options.penstock.is_file():
        parser.error(f"there is no program at {options.penstock}")
    generator = producer.beside(options.penstock.resolve())
    if NEED_PRODUCER.intersection(options.only) and not generator.is_file():
        parser.error(f"the server's cases need the load generator at {generator}")
    shipper = agent.beside(options.penstock.resolve())
    if NEED_AGENT.intersection(options.only) and not shipper.is_file():
        parser.error(f"the agent's cases need the agent at {shipper}")
    if NEED_RSYSLOG.intersection(options.only) and not rsyslog.program():
        parser.error(f"{' and '.join(sorted(NEED_RSYSLOG))} need rsyslogd")
    return options


def main() -> int:
    options = arguments()
    penstock = Penstock(options.penstock.resolve())
    work = options.work.resolve()
    work.mkdir(parents=True, exist_ok=True)
    results: list[report.Result] = []
    failed = False
    for name in options.only:
        print(f"{name}...", file=sys.stderr)
        with tempfile.TemporaryDirectory(prefix="scratch-", dir=work) as scratch:
            bench = Bench(penstock, work, Path(scratch), options.rows, options.runs, options.scale)
            try:
                results += CASES[name](bench)
            except (Disagreement, ServerError, DatabaseError, DebeziumError) as error:
                print(f"{name} FAILED: {error}", file=sys.stderr)
                failed = True
    rows = None if CAPTURING.keys() >= set(options.only) else options.rows
    print(report.render(results, penstock.version(), rows, options.runs, options.scale))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
