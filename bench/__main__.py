"""Times Penstock beside its peers, checks that they agree, and prints the medians as Markdown."""

import argparse
import sys
import tempfile
from pathlib import Path

from bench import report
from bench.cases import CASES, OPT_IN, Bench
from bench.check import Disagreement
from bench.penstock import Penstock


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--penstock", type=Path, required=True, help="a release build")
    parser.add_argument("--rows", type=positive, default=4_000_000, help="default: %(default)s")
    parser.add_argument("--runs", type=positive, default=3, help="default: %(default)s")
    parser.add_argument(
        "--only",
        nargs="+",
        choices=CASES,
        default=[name for name in CASES if name not in OPT_IN],
        metavar="NAME",
        help=f"any of {', '.join(CASES)} (default: all but {', '.join(OPT_IN)})",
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
            try:
                results += CASES[name](
                    Bench(penstock, work, Path(scratch), options.rows, options.runs)
                )
            except Disagreement as error:
                print(f"{name} FAILED: {error}", file=sys.stderr)
                failed = True
    print(report.render(results, penstock.version(), options.rows, options.runs))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
