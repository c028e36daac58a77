"""Times vLLM's offline engine with several attention back ends, on a model with random weights.

An arm is BACKEND[:CACHE_DTYPE][:MODE], and a wave is arms joined by commas. A wave's engines start
side by side, and are then timed one at a time. A timed engine takes 21 GiB of GPU memory, or 17
with an 8-bit cache. One with a MODE takes 12, and is only compared with the first arm.
"""

import argparse
import json
import os
import re
import sys
import tempfile
import time
from pathlib import Path

from .arms import ENVIRONMENT, MODEL, MODES, TINY_MODEL, Arm
from .engines import Engine
from .rows import Agreement, Values, all_rows

WAVES = (
    "FLASH_ATTN,JITKV,TRITON_ATTN,JITKV:compile",
    "FLASH_ATTN:fp8,JITKV:fp8,JITKV:int4_per_token_head,JITKV:mixed-graphs",
    "JITKV:growing-cache",
)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m jitkv.bench.vllm",
        description=__doc__,
        epilog=f"The modes are {', '.join(MODES)}.",
    )
    add = parser.add_argument
    add("waves", nargs="*", default=WAVES, metavar="WAVE", help=f"default: {' '.join(WAVES)}")
    add("--rows", default="", metavar="REGEX", help="time only the rows whose title matches")
    add("--json", type=Path, metavar="FILE", help="save the rows as they finish")
    add("--logs", type=Path, metavar="FOLDER", help="for each engine's log (default: a new one)")
    add("--start-limit", type=float, default=600, metavar="SECONDS", help="for each wave")
    add("--tiny", action="store_true", help="a toy model and toy rows, to try the benchmark")
    args = parser.parse_args()
    try:
        args.waves = [[Arm.named(name) for name in wave.split(",")] for wave in args.waves]
        args.rows = re.compile(args.rows)
    except (ValueError, re.error) as error:
        parser.error(str(error))
    names = [arm.name for wave in args.waves for arm in wave]
    if len(set(names)) < len(names):
        parser.error("each arm can run only once")
    return args


def _speed(name: str, row: Values) -> str:
    """With its ratio to the first arm that has its cache dtype, or else to the first of all."""
    dtype = Arm.named(name).cache_dtype
    alike = next(one for one in row if Arm.named(one).cache_dtype == dtype)
    base = next(iter(row)) if alike == name else alike
    ratio = "" if base == name else f" ({row[name] / row[base]:.3f}x {base})"
    return f"{name} {row[name]:.0f}{ratio}"


def _run(waves: list[list[Engine]], args: argparse.Namespace) -> None:
    began, results = time.monotonic(), dict[str, Values]()
    # The comparison always runs: it also makes each engine compile what it compiles on first use.
    agreement, *timed_rows = all_rows(args.tiny)
    rows = [agreement, *(row for row in timed_rows if args.rows.search(row.title))]
    for wave in waves:
        for engine in wave:
            engine.send("start", engine.arm, TINY_MODEL if args.tiny else MODEL)
        deadline = time.monotonic() + args.start_limit
        for engine in wave:
            if state := engine.receive(deadline):
                print(f"{engine.arm.name} is up at {time.monotonic() - began:.0f} s: {state}")
        for row in rows:
            is_speed = not isinstance(row, Agreement)
            if values := row.measure([one for one in wave if not (is_speed and one.arm.mode)]):
                so_far = results[row.title] = results.get(row.title, {}) | values
                cells = (
                    _speed(name, so_far) if is_speed else f"{name} {value:.4f}"
                    for name, value in values.items()
                )
                print(f"{row.title}: {' | '.join(cells)}")
            if args.json:
                args.json.write_text(json.dumps(results, indent=1))
        for engine in wave:
            engine.stop()
    print(f"done in {time.monotonic() - began:.0f} s")


def main() -> int:
    args = _arguments()
    os.environ.update(ENVIRONMENT)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    logs = args.logs or Path(tempfile.mkdtemp(prefix="jitkv-vllm-"))
    logs.mkdir(parents=True, exist_ok=True)
    waves = [[Engine(arm, logs) for arm in wave] for wave in args.waves]
    engines = [engine for wave in waves for engine in wave]
    try:
        _run(waves, args)
    finally:
        for engine in engines:
            engine.stop()
    return int(any(engine.has_failed for engine in engines))


if __name__ == "__main__":
    sys.exit(main())
