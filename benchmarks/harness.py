"""What the benchmarks share: the backends, fresh processes, and results as tables or as JSON."""

import argparse
import json
import multiprocessing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pcmm_torch._elgamal.points import CURVES
from pcmm_torch._io.limits import set_threads
from pcmm_torch._io.terminal import format_bytes, format_seconds, format_table
from pcmm_torch.cli.bench.workloads import hardware, median_seconds

__all__ = [
    "CURVE_OF",
    "FAST_BACKENDS",
    "Row",
    "in_fresh_process",
    "median_seconds",
    "parser",
    "report",
]

CURVE_OF = {backend: curve for curve in CURVES.values() for backend in curve.backends}
FAST_BACKENDS = [
    backend
    for backend, curve in CURVE_OF.items()
    if backend == curve.backends[0] or not backend.endswith(("portable", "miracl"))
]
"""Each curve's default, and the others that use vector instructions."""

Row = Mapping[str, object]
"""A key that ends in `seconds` or `bytes` has that unit. `None` is a figure not measured."""


def _on_one_thread(function: Callable[..., Any], *arguments: object) -> Any:
    set_threads(1)
    return function(*arguments)


def in_fresh_process(function: Callable[..., Any], *arguments: object) -> Any:
    """On one thread, in a process that has built no table yet."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, function.__module__])
    with context.Pool(1) as pool:
        return pool.apply(_on_one_thread, (function, *arguments))


def parser(description: str | None) -> argparse.ArgumentParser:
    arguments = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    arguments.add_argument("--json", action="store_true", help="print one JSON object")
    return arguments


def report(options: argparse.Namespace, tables: Mapping[str, Sequence[Row]]) -> None:
    """Print the hardware, and each table under its title."""
    if options.json:
        print(json.dumps({"hardware": hardware(), **tables}, indent=1))
        return
    print(hardware())
    for title, rows in tables.items():
        print(f"\n{title}\n{_table(rows) if rows else 'nothing was measured'}")


def _table(rows: Sequence[Row]) -> str:
    keys = list(dict.fromkeys(key for row in rows for key in row))
    header = [key.removesuffix("_seconds").removesuffix("_bytes").replace("_", " ") for key in keys]
    align = "".join("<" if isinstance(rows[0].get(key), str) else ">" for key in keys)
    return format_table(header, [[_cell(k, row.get(k)) for k in keys] for row in rows], align=align)


def _cell(key: str, value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list):
        return ", ".join(map(str, value))
    if not isinstance(value, int | float):
        return "-" if value is None else str(value)
    if key.endswith("seconds"):
        return format_seconds(value)
    if key.endswith("bytes"):
        return format_bytes(value)
    if key == "cosine":  # three digits would show it as 1
        return f"{value:.5f}"
    return f"{value:,.0f}" if isinstance(value, int) or abs(value) >= 999.5 else f"{value:.3g}"
