"""Measurements, as a table and as JSON."""

import json
import platform
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch

from jitkv.bench.case import Case

FORMAT_VERSION = 1
_ERROR_WIDTH = 300


def is_ours(contender: str) -> bool:
    return contender.split()[0] == "jitkv"


@dataclass
class Row:
    """One case, timed one way."""

    suite: str
    group: str
    size: str
    method: str
    nbytes: int
    ceiling: str | None
    tokens: int = 0
    microseconds: dict[str, float] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)
    deviations: dict[str, float] = field(default_factory=dict)  # |result - exact| / |exact|
    flops: int = 0

    def fastest_peer_us(self) -> float | None:
        times = self.microseconds.items()
        peers = (us for name, us in times if not is_ours(name) and name != self.ceiling)
        return min(peers, default=None)


@dataclass
class Results:
    machine: str
    rows: list[Row] = field(default_factory=list)

    def save(self, path: Path) -> None:
        # By rename, so that a killed run leaves the rows it finished.
        partial = path.with_name(path.name + ".partial")
        rows = [vars(row) for row in self.rows]
        document = {"version": FORMAT_VERSION, "machine": self.machine, "rows": rows}
        partial.write_text(json.dumps(document) + "\n")
        partial.replace(path)

    @classmethod
    def load(cls, path: Path) -> "Results":
        document = json.loads(path.read_text())
        version = document.get("version") if isinstance(document, dict) else None
        if version != FORMAT_VERSION:
            raise ValueError(f"{path}: expected results of version {FORMAT_VERSION}, got {version}")
        return cls(document["machine"], [Row(**row) for row in document["rows"]])


def describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        name = f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    return f"{name}, torch {torch.__version__}"


class Table:
    """Formats a suite's rows one at a time, in columns chosen beforehand."""

    _SUMMARY = ("GB/s", "vs peers", "of ceiling")

    def __init__(self, suite: str, cases: Sequence[Case]) -> None:
        self._suite = suite
        self._contenders = list(dict.fromkeys(name for case in cases for name in case.contenders))
        self._name_width = max(len(case.name) for case in cases)
        self._method_width = max(len(method.name) for case in cases for method in case.methods)

    def header(self) -> str:
        return self._line(f"{self._suite} (µs)", "", [*self._contenders, *self._SUMMARY])

    def format(self, row: Row) -> str:
        cells = [_cell(row, name) for name in self._contenders]
        lines = [self._line(f"{row.group}, {row.size}", row.method, cells + _summary(row))]
        if row.tokens:
            times = (row.microseconds.get(name) for name in self._contenders)
            rates = [f"{row.tokens * 1e6 / us:.1f}" if us else "" for us in times]
            lines.append(self._line("  tokens/s", "", rates))
        if row.flops:
            times = (row.microseconds.get(name) for name in self._contenders)
            rates = [f"{row.flops / us / 1e6:.0f}" if us else "" for us in times]
            lines.append(self._line("  TFLOPS", "", rates))
        if row.deviations:
            found = (row.deviations.get(name) for name in self._contenders)
            lines.append(
                self._line("  error", "", ["" if x is None else f"{x:.2%}" for x in found])
            )
        lines += [format_error(name, error) for name, error in row.errors.items()]
        return "\n".join(lines)

    def _line(self, name: str, method: str, cells: Iterable[str]) -> str:
        titles = (*self._contenders, *self._SUMMARY)
        widths = (max(len(title), 7) for title in titles)
        padded = map(str.rjust, cells, widths)
        left = (name.ljust(self._name_width), method.ljust(self._method_width))
        return "  ".join((*left, *padded)).rstrip()


def format_error(contender: str, error: str) -> str:
    return f"  ! {contender}: {' '.join(error.split())[:_ERROR_WIDTH]}"


def _cell(row: Row, contender: str) -> str:
    if contender not in row.microseconds:
        return "failed" if contender in row.errors else ""
    us = row.microseconds[contender]
    return f"{us:.{2 if us < 100 else 1 if us < 1000 else 0}f}"


def _summary(row: Row) -> list[str]:
    ours = row.microseconds.get("jitkv")
    if not ours:
        return ["", "", ""]
    peer, ceiling = row.fastest_peer_us(), row.microseconds.get(row.ceiling or "")
    return [
        f"{row.nbytes / ours / 1e3:.1f}" if row.nbytes else "",
        f"{peer / ours:.2f}x" if peer else "",
        f"{ceiling / ours:.0%}" if ceiling else "",
    ]
