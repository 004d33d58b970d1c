"""Four standard products, how a scheme is timed on one, and on what machine. Needs numpy alone."""

import abc
import contextlib
import math
import platform
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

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


Matrix = NDArray[np.int64]
Shape = tuple[int, int, int]
"""The rows and columns of the weights, then the columns of the input."""

WORKLOADS: dict[str, Shape] = {
    "layer": (128, 784, 1),
    "batch": (128, 784, 64),
    "square": (128, 128, 128),
    "search": (10000, 384, 1),
}
LARGEST_INPUT = 127


def signed_weights(rows: int, columns: int, bits: int = 8) -> Matrix:
    largest = 2 ** (bits - 1) - 1
    return np.random.default_rng(0).integers(-largest, largest + 1, (rows, columns))


def inputs(rows: int, columns: int) -> Matrix:
    return np.random.default_rng(1).integers(-LARGEST_INPUT, LARGEST_INPUT + 1, (rows, columns))


@dataclass(frozen=True)
class Cost:
    """One round trip. Every phase includes its own reading and writing of bytes."""

    encrypt_seconds: float
    evaluate_seconds: float
    decrypt_seconds: float
    total_seconds: float
    up_bytes: int
    down_bytes: int
    key_bytes: int
    largest_error: float
    extrapolated: bool
    set_up_seconds: float = 0.0


class Trip(NamedTuple):
    """A round trip's result, the seconds of each phase of `Stepwise`, and the bytes each way."""

    result: NDArray[Any]
    seconds: dict[str, float]
    up: int
    down: int


class Scheme(abc.ABC):
    """A client and a server that exchange bytes. Keys and weights are prepared beforehand."""

    key_bytes = 0
    """What the server must be sent once, beyond what comes with each request."""
    tolerance = 0.0
    """How far a result may be from the true product: 0 if the scheme is exact."""

    @abc.abstractmethod
    def trip(self, values: Matrix) -> Trip: ...


class Stepwise(Scheme):
    """A scheme whose phases are separate calls."""

    @abc.abstractmethod
    def encrypt(self, values: Matrix) -> list[bytes]: ...

    @abc.abstractmethod
    def receive(self, request: list[bytes]) -> Any: ...

    @abc.abstractmethod
    def multiply(self, received: Any) -> list[bytes]: ...

    @abc.abstractmethod
    def decrypt(self, reply: list[bytes]) -> NDArray[Any]: ...

    def trip(self, values: Matrix) -> Trip:
        watch = Stopwatch()
        with watch("encrypt"):
            request = self.encrypt(values)
        with watch("receive"):
            received = self.receive(request)
        with watch("multiply"):
            reply = self.multiply(received)
        with watch("decrypt"):
            result = self.decrypt(reply)
        return Trip(result, watch.seconds, sum(map(len, request)), sum(map(len, reply)))


def measure(
    prepare: Callable[[Matrix, int], Scheme],
    shape: Shape,
    *,
    part: Shape | None = None,
    budget: float = 1.0,
) -> Cost:
    """Time round trips of `prepare(weights, columns)` for `budget` seconds, checking every result.

    With `part`, that smaller product is run, and each phase is scaled by its own share of the work.
    """
    rows, inner, columns = part or shape
    weights, values = signed_weights(rows, inner), inputs(inner, columns)
    expected = weights @ values
    scheme = prepare(weights, columns)
    trips: list[dict[str, float]] = []
    start = time.perf_counter()
    while not trips or time.perf_counter() < start + trips[0].get("set_up", 0.0) + budget:
        result, seconds, up, down = scheme.trip(values)
        error = float(np.abs(result - expected).max())
        if not error <= scheme.tolerance:
            raise ArithmeticError(f"{type(scheme).__name__} is off by {error} at the size {shape}")
        trips.append(seconds)

    def typical(phase: str) -> float:  # the first trip builds tables, so it counts only if alone
        return statistics.median(trip[phase] for trip in trips[1:] or trips)

    growth = shape[0] / rows, shape[1] / inner, shape[2] / columns
    more_inputs, more_outputs = growth[1] * growth[2], growth[0] * growth[2]
    encrypt = typical("encrypt") * more_inputs
    evaluate = typical("receive") * more_inputs + typical("multiply") * math.prod(growth)
    decrypt = typical("decrypt") * more_outputs
    return Cost(
        encrypt_seconds=encrypt,
        evaluate_seconds=evaluate,
        decrypt_seconds=decrypt,
        total_seconds=encrypt + evaluate + decrypt,
        up_bytes=round(up * more_inputs),
        down_bytes=round(down * more_outputs),
        key_bytes=scheme.key_bytes,
        largest_error=error,
        extrapolated=(rows, inner, columns) != shape,
        set_up_seconds=trips[0].get("set_up", 0.0) * growth[0] * growth[1],
    )
