"""What a command says: facts on standard output, and notes on standard error."""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence

from .._display.terminal import inert


def print_notes(notes: Iterable[str]) -> None:
    """Say what was assumed or left out. Commands do so once they succeed: a failure is one line."""
    for note in notes:
        print(f"pcmm: note: {inert(note)}", file=sys.stderr)


def print_report(as_json: bool, facts: Mapping[str, object], lines: Mapping[str, object]) -> None:
    """`facts` for a program, or else `lines` for a person."""
    print(json.dumps(facts, allow_nan=False) if as_json else format_lines(lines))


def format_lines(lines: Mapping[str, object] | Sequence[tuple[str, object]]) -> str:
    """Titles in one column, and inert text in the next."""
    pairs = list(lines.items() if isinstance(lines, Mapping) else lines)
    width = max(len(title) for title, _ in pairs) + 2
    return "\n".join(f"{title:{width}}{inert(text)}" for title, text in pairs)


def format_shape(shape: Sequence[object]) -> str:
    return " × ".join("?" if size is None else str(size) for size in shape) or "one value"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
