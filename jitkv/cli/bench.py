"""Time jitkv beside each installed peer (vLLM, SGLang, FlashInfer) and a hardware ceiling."""

import argparse
import re
import runpy
from pathlib import Path

import torch

from jitkv.bench import runner, suites
from jitkv.bench.case import Case
from jitkv.bench.results import Results, Table, describe_machine, format_error, is_ours


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suites", nargs="*", help=f"default: all of {', '.join(suites.names())}")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: the GPU, if any")
    for subject in ("cases", "contenders", "methods"):
        explanation = f"run only the {subject} whose name matches"
        parser.add_argument(
            f"--{subject}", type=_pattern, default="", metavar="REGEX", help=explanation
        )
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the rows as they finish")
    parser.add_argument("--list", action="store_true", help="name the cases and run nothing")
    parser.add_argument(
        "--build-only", action="store_true", help="run each contender once, untimed, to compile it"
    )
    parser.add_argument(
        "--shard",
        type=_shard,
        default=(0, 1),
        metavar="I/N",
        help="take every Nth group of cases, from the Ith (0 is the first): for parallel builds",
    )
    parser.add_argument(
        "--plugin",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="a Python file whose `contenders(suite, case)` returns more contenders, by name",
    )


def run(args: argparse.Namespace) -> int:
    """Returns 1 if jitkv failed in any case. A peer's failure is only reported."""
    device = _device(args.device)
    chosen = _choose(args, device)
    if args.list:
        for suite, cases in chosen.items():
            for case in cases:
                print(f"{suite}: {case.name} [{', '.join(case.contenders)}]")
        return 0
    with runner.working_on(device):
        failed = _build(chosen, device) if args.build_only else _measure(chosen, device, args.json)
    return int(any(map(is_ours, failed)))


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is no regular expression: {error}") from None
    return text


def _shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError(f"expected I/N with I less than N, got {text!r}")
    return int(match[1]), int(match[2])


def _device(name: str | None) -> torch.device:
    if name != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if name == "cuda":
        raise ValueError("--device cuda: torch finds no GPU")
    return torch.device("cpu")


def _plugin(path: Path) -> runner.Plugin:
    plugin = runpy.run_path(str(path)).get("contenders")
    if plugin is None:
        raise ValueError(f"--plugin: {path} defines no function `contenders`")
    return plugin


def _choose(args: argparse.Namespace, device: torch.device) -> dict[str, list[Case]]:
    known = suites.names()
    for name in args.suites:
        if name not in known:
            raise ValueError(f"expected a suite among {', '.join(known)}, got {name!r}")
    plugins = [_plugin(path) for path in args.plugin]
    matching = [
        (suite, case)
        for suite in dict.fromkeys(args.suites or known)
        for case in runner.select(suite, device, args.cases, args.contenders, args.methods, plugins)
    ]
    if not matching:
        raise ValueError("no case matches; `jitkv bench --list` names them")
    index, shards = args.shard
    groups = list(dict.fromkeys((suite, case.group) for suite, case in matching))[index::shards]
    chosen: dict[str, list[Case]] = {}
    for suite, case in matching:
        if (suite, case.group) in groups:
            chosen.setdefault(suite, []).append(case)
    return chosen


def _build(chosen: dict[str, list[Case]], device: torch.device) -> set[str]:
    failed: set[str] = set()
    for suite, cases in chosen.items():
        for case in cases:
            for name, error in runner.build(case, device).items():
                print(f"{suite}: {case.name}\n{format_error(name, error)}", flush=True)
                failed.add(name)
    print(f"ran {sum(map(len, chosen.values()))} cases once")
    return failed


def _measure(chosen: dict[str, list[Case]], device: torch.device, path: Path | None) -> set[str]:
    results = Results(describe_machine(device))
    if path:
        results.save(path)  # A bad path fails before the run, not after.
    print(results.machine)
    for suite, cases in chosen.items():
        table = Table(suite, cases)
        print(f"\n{table.header()}", flush=True)
        for case in cases:
            for row in runner.measure(suite, case, device):
                print(table.format(row), flush=True)
                results.rows.append(row)
            if path:
                results.save(path)
    return {name for row in results.rows for name in row.errors}
