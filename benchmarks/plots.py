"""Draws the plots of docs/performance.md from what `peers --json` and `paper --json` printed."""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator
from PIL import Image

from pcmm_torch._io.terminal import format_bytes, format_seconds
from pcmm_torch.cli.bench.workloads import WORKLOADS

Rows = list[dict[str, Any]]

OURS, THEIRS = "#0072b2", "#a8a8a8"
DURATIONS = {"1 ms": 1e-3, "30 ms": 0.03, "1 s": 1, "1 min": 60, "1 h": 3600}
METHODS = {
    "schoolbook": ("Schoolbook, MIRACL", "#666666"),
    "strassen": ("Strassen, MIRACL", "#e69f00"),
    "cussen": ("Cussen, MIRACL", "#009e73"),
    "ours": ("auto, {our_backend}", OURS),
}


def bars(axes: Axes, rows: Rows, values: list[float], labels: list[str]) -> None:
    names = [row["scheme"] for row in rows]
    colours = [OURS if name.startswith("pcmm") else THEIRS for name in names]
    axes.bar_label(axes.barh(names, values, color=colours, log=True), labels, padding=3)
    axes.yaxis.set_inverted(True)
    axes.xaxis.set_visible(False)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def peers_figure(tables: dict[str, Rows]) -> Figure:
    workloads = {name: tables[name] for name in WORKLOADS if name in tables}
    figure = Figure((9, 0.6 + 1.6 * len(workloads)), layout="constrained")
    grid = figure.subplots(len(workloads), 2, sharex="col", sharey="row", squeeze=False)
    for (time, traffic), (name, rows) in zip(grid, workloads.items(), strict=True):
        seconds = [row["total_seconds"] for row in rows]
        marks = [" *" * row["extrapolated"] for row in rows]
        bars(
            time,
            rows,
            seconds,
            [format_seconds(s) + m for s, m in zip(seconds, marks, strict=True)],
        )
        sizes = [row["up_bytes"] + row["down_bytes"] for row in rows]
        bars(traffic, rows, sizes, [format_bytes(size) for size in sizes])
        shape = " × ".join(map(str, WORKLOADS[name]))
        time.set_title(f"{name}, {shape}: time", loc="left", fontsize=11)
        traffic.set_title("bytes, up and down", loc="left", fontsize=11)
    for axes in grid[0]:
        low, high = axes.get_xlim()
        axes.set_xlim(low / 1.5, high * 3)  # room for the labels
    figure.supxlabel("Log scales; shorter is better.  * extrapolated from a part", fontsize=10)
    return figure


def paper_figure(times: Rows) -> Figure:
    widths = sorted({row["t"] for row in times})
    figure = Figure((9, 3.8), layout="constrained")
    panels = figure.subplots(1, len(widths), sharey=True, squeeze=False)[0]
    for axes, bits in zip(panels, widths, strict=True):
        rows = [row for row in times if row["t"] == bits]
        sizes = [row["n"] for row in rows]
        for method, (label, colour) in METHODS.items():
            seconds = [row[f"{method}_seconds"] for row in rows]
            axes.loglog(sizes, seconds, color=colour, label=label.format(**rows[0]))
            fills = ["white" if method in row["extrapolated"] else colour for row in rows]
            axes.scatter(sizes, seconds, 22, fills, edgecolors=colour, zorder=3)
        axes.set(title=f"t = {bits}", xlabel="n")
        axes.set_xticks(sizes[::2], map(str, sizes[::2]))
        axes.xaxis.set_minor_locator(NullLocator())
        axes.set_yticks(list(DURATIONS.values()), list(DURATIONS))
        axes.yaxis.set_minor_locator(NullLocator())
        axes.grid(color="#e8e8e8")
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.supxlabel("One n × n × n product. Hollow points are extrapolated.", fontsize=10)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", type=Path, help="JSON files; their tables are joined")
    parser.add_argument("--output", type=Path, default=Path("docs/images"), metavar="DIR")
    options = parser.parse_args()
    tables: dict[str, Rows] = defaultdict(list)
    for path in options.results:
        for title, rows in json.loads(path.read_text()).items():
            if isinstance(rows, list):
                tables[title] += rows
    figures = {}
    if tables.keys() & WORKLOADS:
        figures["peers.png"] = peers_figure(tables)
    if "times" in tables:
        figures["paper.png"] = paper_figure(tables["times"])
    if not figures:
        parser.error("these files hold no times from benchmarks.peers or benchmarks.paper")
    options.output.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        path = options.output / name
        figure.savefig(path, dpi=110)
        with Image.open(path) as image:
            small = image.convert("RGB").quantize(64, Image.Quantize.MAXCOVERAGE)
        small.save(path, optimize=True)
        print(path)


if __name__ == "__main__":
    main()
