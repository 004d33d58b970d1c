"""One progress bar over a whole forward pass, moved along by the layers inside it."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from torch import nn

from .._convert.eager import eager
from .._display.progress import ProgressBar


class Pass:
    """The progress of a forward pass, in which each layer has an equal share of the bar."""

    def __init__(self, layers: int) -> None:
        self.bar = ProgressBar("Forward pass", layers)
        self._layers = layers
        self._seen: set[str] = set()
        self._start = self._length = 0.0

    def begin(self, name: str, request: int, requests: int) -> None:
        """Move to one of a layer's requests."""
        self._seen.add(name)
        self._length = 1 / requests
        self._start = len(self._seen) - 1 + request * self._length
        self.bar.note(name)
        self(0, 1)

    def __call__(self, done: int, total: int) -> None:
        """Move within the present request."""
        position = self._start + self._length * done / max(total, 1)
        self.bar(min(position, self._layers), self._layers)


current_pass: ContextVar[Pass | None] = ContextVar("pcmm_pass", default=None)


@eager
def _end_pass(*_: object) -> None:
    if (running := current_pass.get()) is not None:
        running.bar.close()
        current_pass.set(None)


class _BeginPass:
    def __init__(self, layers: int) -> None:
        self._layers = layers

    @eager
    def __call__(self, *_: object) -> None:
        _end_pass()
        current_pass.set(Pass(self._layers))


def show_progress(model: nn.Module, layers: int) -> None:
    """Give each call of `model`, which has that many encrypted layers, a progress bar."""
    model.register_forward_pre_hook(_BeginPass(layers))
    model.register_forward_hook(_end_pass, always_call=True)


@contextlib.contextmanager
def layer_progress() -> Iterator[Pass]:
    """The running pass, or a pass of one layer if a part of the model was called directly."""
    running = current_pass.get()
    own = running is None
    if running is None:
        running = Pass(1)
        current_pass.set(running)
    try:
        yield running
    except KeyboardInterrupt:  # torch calls no hook for this one
        own = True
        raise
    finally:
        if own:
            _end_pass()
