"""Progress bars that appear only on a terminal, and only once the work has proved slow."""

import sys
from typing import Self

from .terminal import inert, is_terminal

_DELAY_SECONDS = 1.0
_LAYOUT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
_COUNTED_LAYOUT = "{desc} |{bar}| {n_fmt}/{total_fmt} {unit}, {elapsed}<{remaining}{postfix}"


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
