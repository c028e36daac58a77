"""Draw a chart from the JSON that `jitkv bench` saved."""

import argparse
import importlib.util
import re
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", type=Path, help="the file from `jitkv bench --json`")
    parser.add_argument("image", type=Path, help="the file to write: .png, .svg or .pdf")
    parser.add_argument(
        "--cases",
        default="",
        metavar="REGEX",
        help='draw only the rows whose "suite: case, method" matches',
    )


def run(args: argparse.Namespace) -> int:
    try:
        cases = re.compile(args.cases)
    except re.error as error:
        raise ValueError(
            f"--cases must be a regular expression, got {args.cases!r}: {error}"
        ) from None
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("matplotlib is missing: pip install 'jitkv[chart]'")
    from jitkv.bench import chart
    from jitkv.bench.results import Results

    results = Results.load(args.results)
    rows = [
        row
        for row in results.rows
        if "jitkv" in row.microseconds
        and cases.search(f"{row.suite}: {row.group}, {row.size}, {row.method}")
    ]
    if not rows:
        raise ValueError(f"no row with a time for jitkv matches {args.cases!r}")
    chart.draw(rows, results.machine, args.image)
    return 0
