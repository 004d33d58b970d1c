"""One forward pass of a model: its progress bar, and the path through its layers that it takes."""

import contextlib
import math
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Self

import numpy as np

from .._errors import PrivacyWarning, UnsupportedError
from .._io import terminal
from .._io.terminal import escape
from .._pickles import pickled
from .._plan.geometry import Shape
from .product import rehearsal

_Path = list[tuple[str, Shape]]
_DEEPEST = 6
_REMEMBERED = 64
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


class LayerCall(NamedTuple):
    """All that the server sees of one call of a `ClientLayer`: its samples' count and shape."""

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


@pickled
class Paths:
    """Notices when one model's requests depend on the values of its input, which the server sees.

    Inputs of one kind must lead to the same layers, and those of one size to the same requests.
    """

    def __init__(self) -> None:
        self._layers: dict[object, set[str]] = {}
        self._requests: dict[object, _Path] = {}
        self._warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Paths, ()

    def compare(self, kind: object, sizes: object, path: _Path) -> None:
        if self._warned:
            return
        if len(self._requests) > _REMEMBERED:
            self._layers, self._requests = {}, {}
        names, known = {name for name, _ in path}, self._requests.setdefault((kind, sizes), path)
        differing = names ^ self._layers.setdefault(kind, names)
        if differing or known != path:
            self._warned = True
            differing = differing or {name for name, _ in set(known) ^ set(path)} or names
            warnings.warn(
                "the layers that this model asks for depend on the values of its input, as with "
                f"experts or early exits: the use of '{escape(min(differing), limit=200)}' differs "
                "from an earlier call's. The server sees that path. To hide it, run every branch "
                "on every input, or leave the branches unencrypted with exclude=.",
                PrivacyWarning,
                stacklevel=1,
            )


def _outline(value: Any, kind: list[object], sizes: list[object], depth: int = 0) -> None:
    """Note what is public of an input: its nesting and its switches, and its arrays' sizes."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        shape = (None,) if getattr(value, "is_nested", False) else tuple(value.shape)
        is_switch = shape in ((), (1,)) and "bool" in str(value.dtype)
        kind.append(bool(value) if is_switch else (len(shape), 0 in shape))
        sizes.append(shape)
    elif value is None or isinstance(value, bool | str):
        kind.append(value)
    elif depth < _DEEPEST:
        if not isinstance(value, list | tuple):  # such as a cache of keys and values
            kind += [type(value)] * hasattr(value, "__dict__")
            fields = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
            value = [part for field in fields.items() for part in field]
        sizes.append(len(value))
        for item in value:
            _outline(item, kind, sizes, depth + 1)


class Pass:
    """Each layer has an equal share of the bar, which is made only if the pass proves slow."""

    def __init__(self, layers: int, paths: Paths | None, inputs: object) -> None:
        self.path: _Path = []
        self.schedule: Schedule | None = None
        self.afterwards: list[Callable[[], None]] = []  # what must wait for the last request
        self._layers, self._paths = layers, paths
        self._kind: list[object] = []
        self._sizes: list[object] = []
        _outline(inputs, self._kind, self._sizes)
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
                if completed or schedule.was_left:
                    schedule.complete()
            finally:
                self.schedule = None

    def admit(self, layer: Any, shape: Shape) -> None:
        """A `ClientLayer` asks this before it makes any request for an input of `shape`."""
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

    def end(self, completed: bool) -> None:
        if self._bar is not None:
            self._bar.close()
        if completed and self._paths is not None and rehearsal.get() is None:
            self._paths.compare(tuple(self._kind), tuple(self._sizes), self.path)
        for step in self.afterwards:
            step()


current_pass: ContextVar[Pass | None] = ContextVar("pcmm_pass", default=None)


def begin_pass(layers: int, paths: Paths | None = None, inputs: object = None) -> Pass:
    end_pass(completed=False)
    current_pass.set(running := Pass(layers, paths, inputs))
    return running


def end_pass(*, completed: bool) -> None:
    if (running := current_pass.get()) is not None:
        current_pass.set(None)
        running.end(completed)


@contextlib.contextmanager
def forward_pass(layers: int, paths: Paths | None = None, inputs: object = None) -> Iterator[Pass]:
    """The running pass, or else one of that many layers, for the length of the block."""
    running, completed = current_pass.get(), False
    try:
        yield running or begin_pass(layers, paths, inputs)
        completed = True
    except KeyboardInterrupt:  # torch calls no hook for this one
        running = None
        raise
    finally:
        if running is None:
            end_pass(completed=completed)
