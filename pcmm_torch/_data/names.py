"""Finds a table's columns by name, however a person or an exporter has respelled them."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

from .._errors import FormatError


def folded(text: str) -> str:
    """Text without the differences of letter case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("_", " ").split())


def _as_input(name: str) -> str:
    """The name that skl2onnx gives to a column's input."""
    return re.sub(r"^(?=[0-9])|[^\w+]", "_", unicodedata.normalize("NFC", name))


def candidates(names: Sequence[str], wanted: Sequence[str]) -> list[list[int]]:
    """For each wanted name, the columns whose names are closest to it, if any are close."""
    found: list[list[int]] = [[] for _ in wanted]
    for respell, compare in ((str, str), (_as_input, str), (str, folded), (_as_input, folded)):
        if all(found):
            break
        columns: dict[str, list[int]] = {}
        for index, name in enumerate(names):
            title = name or f"Unnamed: {index}"  # as pandas calls it
            columns.setdefault(compare(respell(title)), []).append(index)
        found = [old or columns.get(compare(w), []) for old, w in zip(found, wanted, strict=True)]
    return found


def best_header(lines: Iterable[Sequence[str]], wanted: Sequence[str]) -> tuple[int, int]:
    """How many of the wanted names the best line has, and the index of the first such line."""
    most = best = 0
    for index, cells in enumerate(lines if wanted else ()):
        if (hits := sum(map(bool, candidates([*dict.fromkeys(cells)], wanted)))) > most:
            most, best = hits, index
        if most == len(wanted):
            break
    return most, best


def listed(names: Iterable[object]) -> str:
    text = ", ".join(repr(name)[:80] for name in names)
    return text if len(text) <= 300 else f"{text[:300]}..."


def find_columns(names: Sequence[str], wanted: Sequence[str], table: str, remedy: str) -> list[int]:
    """The one column that has each of a model's names."""
    found = dict(zip(wanted, candidates(names, wanted), strict=True))
    # A column that two names share belongs to the one that it spells exactly.
    owners = {columns[0]: name for name, columns in found.items() if columns}
    owners |= {c[0]: name for name, c in found.items() if c and names[c[0]] == name}
    if missing := [name for name, c in found.items() if not c or owners[c[0]] != name]:
        raise FormatError(
            f"{table} has no column {listed(missing)}, which the model takes; it has "
            f"{listed(filter(None, names)) or 'no header'}. Correct the names, or {remedy}."
        )
    for name, columns in found.items():
        if len(columns) > 1:
            raise FormatError(
                f"{table} has {len(columns)} columns that could be the model's {name[:80]!r}: "
                f"{listed(names[column] for column in columns)}. Rename one, or {remedy}."
            )
    return [found[name][0] for name in wanted]


def find_stated(names: Sequence[str], stated: Sequence[str], width: int, table: str) -> list[int]:
    """The columns that a user chose, by name or by number from 1."""
    chosen = []
    for column, found in zip(stated, candidates(names, stated), strict=True):
        if len(found) > 1:
            raise FormatError(f"{table} has {len(found)} columns named {column!r}; give a number")
        if not (found or (column.isdecimal() and 1 <= int(column) <= width)):
            known = f"they are {listed(filter(None, names))}" if names else "they have no names"
            raise FormatError(f"{table} has no column {column!r} among its {width}; {known}")
        chosen.append(found[0] if found else int(column) - 1)
    return chosen
