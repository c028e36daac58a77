"""Draws results as one panel of bars per group of cases."""

import math
import textwrap
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from jitkv.bench.results import Row, is_ours

_PANELS_PER_LINE = 3
_Colour = str | tuple[float, float, float, float]


def draw(rows: Sequence[Row], title: str, path: Path) -> None:
    """`rows` all have a time for jitkv, which every bar is relative to."""
    panels: dict[str, list[Row]] = {}
    for row in rows:
        panels.setdefault(f"{row.suite}: {row.group}\n({row.method})", []).append(row)
    columns = min(_PANELS_PER_LINE, len(panels))
    lines = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(max(4.6 * columns, 7), 3 * lines + 0.9), layout="constrained")
    colours = _colours(rows)
    for index, (name, panel) in enumerate(panels.items()):
        axes = figure.add_subplot(lines, columns, index + 1)
        axes.set_title(name, fontsize=10)
        _draw_panel(axes, panel, colours)
    figure.suptitle(title)
    figure.supylabel("speed relative to jitkv (higher is better)", fontsize=10)
    handles = [Patch(color=colour, label=name) for name, colour in colours.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=2 * columns + 1, frameon=False)
    figure.savefig(path, dpi=130)


def _colours(rows: Sequence[Row]) -> dict[str, _Colour]:
    ceilings = {row.ceiling for row in rows}
    colours: dict[str, _Colour] = {"jitkv": "#0b57d0"}
    ours = cycle(map(colormaps["tab20c"], range(1, 4)))
    peers = cycle([*map(colormaps["Set2"], range(7)), *map(colormaps["Dark2"], range(1, 7))])
    names = dict.fromkeys(name for row in rows for name in row.microseconds)
    for name in sorted(names, key=lambda name: (name in ceilings, not is_ours(name))):
        if name in ceilings:
            colours[name] = "#c8c8c8"
        elif name not in colours:
            colours[name] = next(ours if is_ours(name) else peers)
    return colours


def _draw_panel(axes: Axes, rows: Sequence[Row], colours: dict[str, _Colour]) -> None:
    names = [name for name in colours if any(name in row.microseconds for row in rows)]
    width = 0.84 / len(names)
    for place, row in enumerate(rows):
        ours = row.microseconds["jitkv"]
        for index, name in enumerate(names):
            if name in row.microseconds:
                centre = place + (index - (len(names) - 1) / 2) * width
                axes.bar(centre, ours / row.microseconds[name], width, color=colours[name])
    letters = 70 // len(rows)  # that fit under a group of bars
    labels = [
        f"{textwrap.fill(row.size, letters)}\n{row.microseconds['jitkv']:,.1f} µs" for row in rows
    ]
    axes.set_xticks(range(len(rows)), labels, fontsize=7)
    axes.axhline(1, color=colours["jitkv"], linewidth=0.6)
    axes.spines[["top", "right"]].set_visible(False)
