"""What a client has left of its quota, so that it begins no job that it cannot finish.

The server does the counting. Nothing here protects it: a client that skips these checks is refused
later, when it has spent what it had.
"""

import contextlib
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from .._bundle.manifest import LayerFacts
from .._bundle.protocol import ROW_TOLERANCE, Allowance, whole_rows
from .._errors import ServerError
from .._io.terminal import escape
from .._plan.geometry import Array, Shape
from .forward import LayerCall, Pass, current_pass
from .product import Rehearsal, rehearsing
from .splitting import limbs_in_a_row

# A set-up counts like rows, and nobody knows how many more the user has. So unless it is asked for,
# it must be a small share of the rows that have been run, and a tiny one of those that are left.
_SHARE_OF_RUN = 1 / 10
_SHARE_OF_LEFT = 1 / 100

_REMEMBERED_SHAPES = 256

_job_over_call: ContextVar[float] = ContextVar("pcmm_job_over_call", default=1.0)


@contextlib.contextmanager
def rows_ahead(*, this_call: int, later: int) -> Iterator[None]:
    """The model's call in the block is part of a job, whose other calls have `later` rows."""
    token = _job_over_call.set(1 + later / max(this_call, 1))
    try:
        yield
    finally:
        _job_over_call.reset(token)


class Demand(NamedTuple):
    """The samples of a layer's call, and those of a set-up that it cannot do without."""

    layer: str
    samples: int
    set_up: int


class _Counting(Rehearsal):
    """Notes each layer's call, and answers it with zeros."""

    def __init__(self) -> None:
        self.calls: list[LayerCall] = []

    def __call__(self, layer: Any, x: Array, bias: Array | None, exact: bool) -> Array:
        self.calls.append(LayerCall.of(layer, x.shape))
        return np.zeros(layer.geometry.output_shape(x.shape))


class Quota:
    """Threads may share one. `ask` fetches the allowance anew, or None if it has been lifted."""

    def __init__(
        self,
        url: str,
        layers: Mapping[str, LayerFacts],
        allowance: Allowance,
        ask: Callable[[], Allowance | None],
    ) -> None:
        self._url, self._layers, self._ask = url, layers, ask
        self._take(allowance)
        self._needed = dict.fromkeys(layers, 0.0)  # by the latest job
        self._run = dict.fromkeys(layers, 0.0)
        self._admitted: weakref.WeakSet[Pass] = weakref.WeakSet()
        self._foreseen: weakref.WeakKeyDictionary[Pass, Sequence[LayerCall]]
        self._foreseen = weakref.WeakKeyDictionary()
        self._by_shapes: dict[tuple[Shape, ...], Sequence[LayerCall]] = {}

    def foresee(self, inputs: Mapping[str, Any], run: Callable[[dict[str, Array]], object]) -> None:
        """Find what the running pass needs, by having `run` try blank inputs in the clear.

        They are blank so that what the server sees next follows from the shapes alone.
        """
        running = current_pass.get()
        if running is None or not all(isinstance(x, np.ndarray) for x in inputs.values()):
            return
        shapes = tuple(x.shape for x in inputs.values())
        if (calls := self._by_shapes.get(shapes)) is None:
            blanks = {
                name: np.full_like(x, "" if x.dtype.kind in "OU" else 0)
                for name, x in inputs.items()
            }
            # If blanks make the model fail, the calls until then are the least that it needs.
            with rehearsing(counting := _Counting()), contextlib.suppress(Exception):
                run(blanks)
            if len(self._by_shapes) >= _REMEMBERED_SHAPES:
                self._by_shapes = {}
            calls = self._by_shapes[shapes] = counting.calls
        self._foreseen[running] = calls

    def admit(self, call: Demand) -> None:
        """Refuse a layer's call that cannot fit. The first of a pass answers for all of the job."""
        running, name = current_pass.get(), call.layer
        rows = self._rows(name, call.samples)
        if running is not None and running not in self._admitted:
            self._admit_job(self._demands_of(running) or [call])
            self._admitted.add(running)
        if running is None or self._is_short(name, rows + self._rows(name, call.set_up)):
            self._admit_job([call])
        self._needed[name] = max(self._needed[name], rows)
        self._run[name] += rows

    def allows_set_up(self, name: str, limbs: int, eager: bool) -> bool:
        """Whether a set-up of that many samples leaves enough. `eager` is `compact=True`."""
        cost, spare = self._rows(name, limbs), self._left[name] - self._needed[name]
        if eager or spare == math.inf:
            return cost <= spare
        run = max(self._run[name], self._needed[name])
        return cost <= min(run * _SHARE_OF_RUN, spare * _SHARE_OF_LEFT)

    def note(self, name: str, left: float) -> None:
        """Take up what a reply says is left for its layer."""
        self._left[name] = left

    def _rows(self, name: str, samples: int) -> float:
        return samples / limbs_in_a_row(self._layers[name])

    def _demands_of(self, running: Pass) -> list[Demand]:
        schedule = running.schedule
        calls = self._foreseen.get(running, ()) if schedule is None else schedule.calls
        return [
            layer.link.demand(layer.served, (shape[0] * layer.input_limbs.count, *shape[1:]))
            for layer, shape in calls
            if layer.link.quota is self  # a model may be made of several that were loaded
        ]

    def _is_short(self, name: str, rows: float) -> bool:
        return self._left[name] < rows - ROW_TOLERANCE

    def _admit_job(self, calls: Sequence[Demand]) -> None:
        job, set_ups = defaultdict[str, float](float), defaultdict[str, float](float)
        for name, samples, set_up in calls:
            job[name] += self._rows(name, samples) * _job_over_call.get()
            set_ups[name] = max(set_ups[name], self._rows(name, set_up))
        totals = {name: job[name] + set_ups[name] for name in job}
        # Other processes may have spent some, and the owner may have given more. A single row is
        # not worth the question, as the server refuses its first request.
        if any(rows > 1 or self._is_short(name, rows) for name, rows in totals.items()):
            self._take(self._ask())
        for name, rows in totals.items():
            if self._is_short(name, rows):
                raise self._refusal(name, rows, set_ups[name])
        self._needed = dict.fromkeys(self._layers, 0.0) | job

    def _refusal(self, name: str, rows: float, set_up: float) -> ServerError:
        assert self.allowance is not None
        part = f", of which {set_up:.3g} set up so large a convolution" if set_up else ""
        return ServerError(
            f"the server at {self._url} would answer 403: the client "
            f"'{escape(self.allowance.client, limit=80)}' has {whole_rows(self._left[name]):,} "
            f"left of its quota of {self.allowance.quota:,} rows, and this job needs "
            f"{math.ceil(rows - ROW_TOLERANCE):,} for layer '{escape(name, limit=200)}'{part}. "
            "Send fewer rows, or ask the server's owner for a larger quota."
        )

    def _take(self, allowance: Allowance | None) -> None:
        if allowance is None:
            self._left = dict.fromkeys(self._layers, math.inf)
        else:
            self._left = dict(zip(self._layers, allowance.left, strict=True))
        self.allowance = allowance
