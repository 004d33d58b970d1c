"""Timing, and naming the machine that was timed. Needs nothing but the standard library."""

import contextlib
import platform
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from ..._io.machine import cores


class Stopwatch:
    """Adds up the time spent in named phases: `with watch("encrypt"): ...`.

    Time in a phase that lies within another counts for the inner one alone.
    """

    def __init__(self) -> None:
        self.seconds: defaultdict[str, float] = defaultdict(float)

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        counted, start = sum(self.seconds.values()), time.perf_counter()
        yield
        elapsed = time.perf_counter() - start
        within = sum(self.seconds.values()) - counted
        self.seconds[phase] += elapsed - within


def median_seconds(call: Callable[[], object], *, budget: float = 0.5) -> float:
    """The median time of `call`, repeated for about `budget` seconds, and at least once.

    The first call fills caches, and counts only if it takes the whole budget.
    """
    times: list[float] = []
    deadline = time.perf_counter() + budget
    while not times or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times)


def hardware() -> str:
    """One line on this machine: its processor, or its board if it has a name, and its cores."""
    name = platform.processor() or "unknown processor"
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text()
        fields = dict(re.findall(r"^([^:\n]+?)\s*: (.+)$", lines, re.MULTILINE))
        name = fields.get("Model") or fields.get("model name") or name
        if "cpu family" in fields and "model" in fields:  # virtual machines give only a brand
            name += f" (family {fields['cpu family']}, model {fields['model']})"
    return f"{name}, {platform.machine()}, {cores()} core{'' if cores() == 1 else 's'}"
