"""Measure what this machine does, in under a minute, with every result checked.

A product that would take too long is run in part and scaled, and is marked with *.
"""

import argparse
import json
from typing import Any

from ..._io.terminal import format_bytes, format_seconds, format_table
from .. import _options

SUMMARY = "measure this machine, beside the paper's Raspberry Pi 5"
EXAMPLES = """
pcmm bench
pcmm bench --threads 4 --json
pcmm bench --curve gls254
PCMM_BACKEND=portable pcmm bench
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads",
        type=_options.whole_number(1, 1024),
        default=1,
        metavar="N",
        help="threads to use (default: 1)",
    )
    parser.add_argument(
        "--seconds",
        type=_options.whole_number(1, 86400),
        default=30,
        metavar="S",
        help="about how long to measure for; with more, less is extrapolated (default: 30)",
    )
    _options.add_curve(parser)
    _options.add_json(parser)


def run(options: argparse.Namespace) -> None:
    from ..._io.limits import set_threads
    from ..bench.survey import survey

    set_threads(options.threads)
    results = survey(options.seconds, **_options.curve_option(options))
    print(json.dumps(results) if options.json else _describe(results))


def _describe(results: dict[str, Any]) -> str:
    def marked(label: str, row: dict[str, Any]) -> str:
        return f"{label} *" if row["extrapolated"] else label

    additions = "\n".join(
        ", ".join(
            f"{backend} {format_seconds(seconds)}"
            for backend, seconds in curve["point_addition_seconds"].items()
        )
        for curve in results["curves"].values()
    )
    phases = ("encrypt", "evaluate", "decrypt", "total")
    workloads = format_table(
        ["workload", "shape", *phases, "up", "down"],
        (
            [
                marked(name, cost),
                " × ".join(map(str, cost["shape"])),
                *(format_seconds(cost[f"{phase}_seconds"]) for phase in phases),
                format_bytes(cost["up_bytes"]),
                format_bytes(cost["down_bytes"]),
            ]
            for name, cost in results["workloads"].items()
        ),
        align="<<",
    )
    set_ups = format_table(
        ["workload", "preparation", "a call after it", "a call without", "calls that repay it"],
        (
            [
                marked(name, cost),
                *(
                    format_seconds(cost[f"{part}_seconds"])
                    for part in ("set_up", "total", "ordinary")
                ),
                cost["calls_to_repay"] or "-",
            ]
            for name, cost in results["workloads"].items()
        ),
    )
    gains = format_table(
        [
            "workload",
            *(f"{name} ({curve['backend']})" for name, curve in results["curves"].items()),
            "gls254's speed",
        ],
        (
            [
                marked(name, cost),
                *map(format_seconds, cost["seconds_by_curve"].values()),
                f"{cost['seconds_by_curve']['p256'] / cost['seconds_by_curve']['gls254']:.1f}×",
            ]
            for name, cost in results["workloads"].items()
        ),
    )
    products = format_table(
        ["n", "here", "the paper's Pi 5", "ratio"],
        (
            [
                marked(str(row["n"]), row),
                format_seconds(row["seconds"]),
                format_seconds(row["paper_pi5_seconds"]),
                f"{row['paper_pi5_seconds'] / row['seconds']:,.1f}×",
            ]
            for row in results["paper"]
        ),
    )
    threads = f"{results['threads']} thread{'' if results['threads'] == 1 else 's'}"
    sections = [
        f"{results['hardware']}\nCurve {results['curve']}, backend {results['backend']}, {threads}",
        f"One point addition, on each backend of each curve\n{additions}",
        f"Round trips, bytes in to bytes out (8-bit weights m × n, times l columns)\n{workloads}",
        f"Those follow a preparation, made once for each layer that is used often\n{set_ups}",
        f"The same round trips on each curve. GLS254 is in no standard\n{gains}",
        f"The product alone, n × n × n, beside Ramapragada and Banerjee's (8 bits)\n{products}",
    ]
    if any(row["extrapolated"] for row in (*results["workloads"].values(), *results["paper"])):
        sections.append("* extrapolated from a part")
    return "\n\n".join(sections)
