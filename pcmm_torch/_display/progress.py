"""Progress bars that appear only on a terminal, and only once the work has proved slow."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Self, TextIO

from .terminal import inert

_DELAY_SECONDS = 1.0
_LAYOUT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
_COUNTED_LAYOUT = "{desc} |{bar}| {n_fmt}/{total_fmt} {unit}, {elapsed}<{remaining}{postfix}"


Progress = Callable[[int, int], object]
"""Called now and then with the work done so far and the total."""


def is_terminal(stream: TextIO | None) -> bool:
    try:
        return stream is not None and stream.isatty()
    except (AttributeError, ValueError):  # a stand-in with no isatty, or a closed file
        return False


class ProgressBar:
    """A bar on standard error that is erased when it closes.

    It is also a `progress(done, total)` callback. With a `unit` it shows counts, not a percentage.
    """

    def __init__(self, label: str, total: float = 1, *, unit: str | None = None) -> None:
        self._bar = None
        if is_terminal(sys.stderr):
            # Imported late: a silent run should not get tqdm's lock and monitor thread.
            from tqdm import tqdm

            self._bar = tqdm(
                desc=inert(label),
                total=total,
                unit=unit or "",
                bar_format=_COUNTED_LAYOUT if unit else _LAYOUT,
                delay=_DELAY_SECONDS,
                miniters=0,
                smoothing=0,
                leave=False,
                dynamic_ncols=True,
            )

    def __call__(self, done: float, total: float) -> None:
        if self._bar is not None:
            self._bar.total = total
            self._bar.update(done - self._bar.n)

    def advance(self, amount: float = 1) -> None:
        if self._bar is not None:
            self._bar.update(amount)

    def note(self, text: str) -> None:
        """Show `text` after the bar, such as the name of the item in hand."""
        if self._bar is not None:
            self._bar.set_postfix_str(inert(text), refresh=False)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Pass:
    """The progress of a forward pass, in which each layer has an equal share of the bar."""

    def __init__(self, layers: int) -> None:
        self.bar = ProgressBar("Forward pass", layers)
        self.afterwards: list[Callable[[], None]] = []  # what must wait for the last request
        self._layers = layers
        self._seen: set[str] = set()
        self._start = self._length = 0.0

    def begin(self, name: str, start: float, stop: float, note: str = "") -> None:
        """Move to a request, which covers the part of the layer from `start` to `stop`."""
        self._seen.add(name)
        self._start, self._length = len(self._seen) - 1 + start, stop - start
        self.bar.note(name + note)
        self(0, 1)

    def __call__(self, done: int, total: int) -> None:
        """Move within the present request."""
        position = self._start + self._length * done / max(total, 1)
        self.bar(min(position, self._layers), self._layers)


current_pass: ContextVar[Pass | None] = ContextVar("pcmm_pass", default=None)


def begin_pass(layers: int) -> Pass:
    end_pass()
    current_pass.set(running := Pass(layers))
    return running


def end_pass() -> None:
    if (running := current_pass.get()) is not None:
        running.bar.close()
        current_pass.set(None)
        for step in running.afterwards:
            step()


@contextlib.contextmanager
def forward_pass(layers: int) -> Iterator[Pass]:
    """The running pass, or else one of that many layers, for the length of the block."""
    running = current_pass.get()
    try:
        yield running or begin_pass(layers)
    except KeyboardInterrupt:  # torch calls no hook for this one
        running = None
        raise
    finally:
        if running is None:
            end_pass()
