"""Progress bars that appear only on a terminal, and only once the work has proved slow."""

import sys
from collections.abc import Callable
from typing import Self, TextIO

from .terminal import inert

DELAY_SECONDS = 1.0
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
    It shows at once if its maker has `waited` out the delay.
    """

    def __init__(
        self, label: str, total: float = 1, *, unit: str | None = None, waited: bool = False
    ) -> None:
        self._bar = None
        if is_terminal(sys.stderr):
            # Imported late: a silent run should not get tqdm's lock and monitor thread.
            from tqdm import tqdm

            self._bar = tqdm(
                desc=inert(label),
                total=total,
                unit=unit or "",
                bar_format=_COUNTED_LAYOUT if unit else _LAYOUT,
                delay=0 if waited else DELAY_SECONDS,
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
