"""What people read at a terminal: tables, sizes, progress bars, and foreign names made harmless."""

import sys
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Self, TextIO


def escape(text: object, *, limit: int | None = None) -> str:
    """`text` on one line, with control and invisible characters spelled out as escapes.

    A name from a file or a peer then cannot move the cursor, reorder a line or forge a log entry.
    Text longer than `limit` loses its middle.
    """
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))
    if limit is None or len(shown) <= limit:
        return shown
    kept = max(limit - 3, 0)
    return f"{shown[: kept // 2]}...{shown[len(shown) - (kept - kept // 2) :]}"


def _scaled(value: float, units: Sequence[str]) -> str:
    """Three significant digits, in units that are 1000 apart."""
    for unit in units[:-1]:
        if abs(value) < 999.5:
            return f"{value:.3g} {unit}".rstrip()
        value /= 1000
    return f"{value:.3g} {units[-1]}" if abs(value) < 999.5 else f"{value:,.0f} {units[-1]}"


def format_bytes(size: float) -> str:
    """Such as `66 B` or `51.7 kB`."""
    return _scaled(size, ("B", "kB", "MB", "GB", "TB"))


def format_count(count: float) -> str:
    """Such as `640` or `1.81 G`."""
    return _scaled(count, ("", "k", "M", "G", "T"))


def format_seconds(seconds: float) -> str:
    """Such as `18 us`, `2.5 s` or `4.2 min`."""
    if seconds >= 6000:
        return f"{seconds / 3600:,.1f} h"
    if seconds >= 100:
        return f"{seconds / 60:.1f} min"
    return _scaled(seconds * 1e9, ("ns", "us", "ms", "s")) if seconds else "0 s"


def _width(text: str) -> int:
    """The terminal cells that `text` takes."""
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(unicodedata.combining(c) > 0 for c in text)


def format_table(
    header: Sequence[str],
    rows: Iterable[Sequence[object]],
    *,
    align: str = "<",
    footer: Sequence[object] | None = None,
) -> str:
    """Columns of escape text under a rule, with `footer` below a second rule.

    `align` has `<` or `>` for each column. Columns beyond its end go to the right.
    """
    lines = [[escape(cell) for cell in row] for row in (header, *rows, *filter(None, [footer]))]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]
    rule = ["-" * width for width in widths]
    if footer:
        lines.insert(-1, rule)
    lines.insert(1, rule)

    def padded(cell: str, width: int, side: str) -> str:
        gap = " " * (width - _width(cell))
        return cell + gap if side == "<" else gap + cell

    sides = align.ljust(len(widths), ">")
    return "\n".join("  ".join(map(padded, line, widths, sides)).rstrip() for line in lines)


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

    hidden = False  # by a command's --quiet

    def __init__(
        self, label: str, total: float = 1, *, unit: str | None = None, waited: bool = False
    ) -> None:
        self._bar = None
        if not self.hidden and is_terminal(sys.stderr):
            # Imported late: a silent run should not get tqdm's lock and monitor thread.
            from tqdm import tqdm

            self._bar = tqdm(
                desc=escape(label),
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
            self._bar.set_postfix_str(escape(text), refresh=False)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
