"""One forward pass of a model: its progress bar, and the schedule that its requests keep to."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import numpy as np

from .._errors import UnsupportedError
from .._io import terminal
from .._io.terminal import escape
from .._plan.geometry import Shape

_MOST_NAMED = 8


class Leak(NamedTuple):
    """Layers whose requests would show the input's values. `how` speaks of those as "them"."""

    layers: Sequence[str]
    how: str

    def refusal(self) -> UnsupportedError:
        names = list(dict.fromkeys(self.layers))
        listed = ", ".join(f"'{escape(name, limit=200)}'" for name in names[:_MOST_NAMED])
        if len(names) > _MOST_NAMED:
            listed += f" and {len(names) - _MOST_NAMED} more"
        kind = "layer" if len(names) == 1 else "layers"
        return UnsupportedError(
            f"the requests for {kind} {listed} would show the server something of the input's "
            f"values: {self.how}. Have the model's owner leave the {kind} unencrypted with "
            "exclude= (--exclude), or accept what the server sees with reveal_path=True "
            "(--reveal-path)."
        )


def hides_path(reveal_path: bool, *, simulate: bool = False) -> bool:
    """Whether requests must follow from the inputs' shapes. A simulation has no server."""
    if not isinstance(reveal_path, bool):
        raise TypeError(f"reveal_path must be True or False, not {reveal_path!r}.")
    return not (reveal_path or simulate)


class LayerCall(NamedTuple):
    """All that the server sees of one call of a `Layer`: its samples' count and shape."""

    layer: Any
    shape: Shape

    @classmethod
    def of(cls, layer: Any, shape: Sequence[int]) -> Self:
        dims = layer.geometry.sample_dims
        return cls(layer, (math.prod(shape[:-dims]), *shape[-dims:]))


class Schedule:
    """The calls that a pass must make, in order. `failure` is why they stop short, if they do."""

    def __init__(self, calls: Sequence[LayerCall], failure: Exception | None = None) -> None:
        self.calls, self._failure = calls, failure
        self.was_left = False
        self._made = 0

    def admit(self, call: LayerCall) -> None:
        """Refuse a call that is not the next one."""
        due = self.calls[self._made : self._made + 1]
        if call in due:
            self._made += 1
            return
        self.was_left = True
        how = "this input leads to other requests than stand-ins of the same shapes did"
        if self._failure is not None:
            how = f"its path is unknown, as the model fails on stand-ins ({self._failure!r:.200})"
        names = [each.layer.name for each in (call, *due)]
        raise Leak(names, escape(how, limit=400)).refusal() from self._failure

    def complete(self) -> None:
        """Make the remaining calls with zeros, so that the server cannot tell where a pass left."""
        for layer, shape in self.calls[self._made :]:
            self.was_left = True
            layer(np.zeros(shape))


class Pass:
    """Each layer has an equal share of the bar, which is made only if the pass proves slow."""

    def __init__(self, layers: int, *, is_hooked: bool) -> None:
        """One that `is_hooked` outlives a Ctrl-C, since torch then calls no hook to end it."""
        self.schedule: Schedule | None = None
        self.afterwards: list[Callable[[], None]] = []  # what must wait for the last request
        self._layers, self.is_hooked = layers, is_hooked
        self._bar: terminal.ProgressBar | None = None
        self._due = time.monotonic() + terminal.DELAY_SECONDS
        self._seen: set[str] = set()
        self._note, self._start, self._length = "", 0.0, 0.0

    @contextlib.contextmanager
    def held_to(self, schedule: Schedule) -> Iterator[None]:
        """The server sees all of `schedule` and nothing else, unless the model fails by itself."""
        self.schedule, completed = schedule, False
        try:
            yield
            completed = True
        finally:
            try:
                # After a bad reply the results are zeros, on which the model's code may fail.
                is_stopped = any(call.layer.link.fuse.blown for call in schedule.calls[:1])
                if completed or schedule.was_left or is_stopped:
                    schedule.complete()
            finally:
                self.schedule = None

    def admit(self, layer: Any, shape: Shape) -> None:
        """A `Layer` asks this before it makes any request for an input of `shape`."""
        if self.schedule is not None:
            self.schedule.admit(LayerCall.of(layer, shape))

    def begin(self, name: str, start: float, stop: float, note: str = "") -> None:
        """Move to a request, which covers the part of the layer from `start` to `stop`."""
        self._seen.add(name)
        self._start, self._length = len(self._seen) - 1 + start, stop - start
        self._note = name + note
        self(0, 1)

    def __call__(self, done: int, total: int) -> None:
        """Move within the present request."""
        if time.monotonic() >= self._due:
            self._bar = self._bar or terminal.ProgressBar("Forward pass", self._layers, waited=True)
            position = self._start + self._length * done / max(total, 1)
            self._bar.note(self._note)
            self._bar(min(position, self._layers), self._layers)

    def end(self) -> None:
        if self._bar is not None:
            self._bar.close()
        for step in self.afterwards:
            step()


current_pass: ContextVar[Pass | None] = ContextVar("pcmm_pass", default=None)


def _begin(layers: int, *, is_hooked: bool) -> Pass:
    _end()
    current_pass.set(running := Pass(layers, is_hooked=is_hooked))
    return running


def _end() -> None:
    if (running := current_pass.get()) is not None:
        current_pass.set(None)
        running.end()


def begin_hooked_pass(layers: int) -> None:
    """A model that is called within a pass which is sure to end becomes a part of that pass."""
    running = current_pass.get()
    if running is None or running.is_hooked:
        _begin(layers, is_hooked=True)


def end_hooked_pass() -> None:
    running = current_pass.get()
    if running is not None and running.is_hooked:
        _end()


@contextlib.contextmanager
def forward_pass(layers: int, *, must_end: bool = False) -> Iterator[Pass]:
    """The running pass, or else one of that many layers, for the length of the block.

    What `must_end`, so that its replies are checked, joins no pass that a hook began.
    """
    running = current_pass.get()
    if running is not None and must_end and running.is_hooked:
        running = None
    try:
        yield running or _begin(layers, is_hooked=False)
    except KeyboardInterrupt:
        running = None
        raise
    finally:
        if running is None:
            _end()
