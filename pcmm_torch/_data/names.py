"""Finds a table's columns by name, however a person or an exporter has respelled them."""

import collections
import itertools
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

from .._errors import FormatError

_Item = TypeVar("_Item")


def folded(text: str) -> str:
    """Text without the differences of letter case, spacing and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().replace("_", " ").split())


def _as_input(name: str) -> str:
    """The name that skl2onnx gives to a column's input."""
    return re.sub(r"^(?=[0-9])|[^\w+]", "_", name)


# The closest first. An accent of its own is no letter to skl2onnx, but an accented letter is.
_RESPELLINGS: list[Callable[[str], str]] = [
    str,
    _as_input,
    lambda name: _as_input(unicodedata.normalize("NFC", name)),
    lambda name: _as_input(unicodedata.normalize("NFD", name)),
]
_COMPARISONS: list[Callable[[str], str]] = [str, folded]


def grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> dict[Any, list[_Item]]:
    groups: dict[Any, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def candidates(names: Sequence[str], wanted: Sequence[str]) -> list[list[int]]:
    """For each wanted name, the columns whose names are closest to it, if any are close."""
    found: list[list[int]] = [[] for _ in wanted]
    titles = [name or f"Unnamed: {index}" for index, name in enumerate(names)]  # as in pandas
    respellings = _RESPELLINGS[:2] if "".join(names).isascii() else _RESPELLINGS
    for compare, respell in itertools.product(_COMPARISONS, respellings):
        if all(found) or not names:
            break
        columns: dict[str, list[int]] = {}
        for index, title in enumerate(titles):
            columns.setdefault(compare(respell(title)), []).append(index)
        found = [old or columns.get(compare(w), []) for old, w in zip(found, wanted, strict=True)]
    return found


def best_header(lines: Iterable[Sequence[str]], wanted: Sequence[str]) -> tuple[int, int]:
    """How many of the wanted names the best line has, and the index of the first such line."""
    most = best = 0
    for index, cells in enumerate(lines if wanted else ()):
        names = as_numbered([*dict.fromkeys(cells)], wanted)
        if (hits := sum(map(bool, candidates(names, wanted)))) > most:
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


def as_numbered(names: list[str], inputs: Sequence[str]) -> list[str]:
    """`names`, with those that skl2onnx numbered replaced by their `inputs`.

    It makes `age_30` and `age_301` of `age<30` and `age>30`, and numbers a `variable` too. Only
    their order tells such columns apart, so the table must keep the order of the inputs.
    """
    exported, counts = dict[str, None](), collections.Counter[str]()
    for base in map(_as_input, names):
        while (name := f"{base}{counts[base] or ''}") in exported:
            counts[base] += 1
        exported[name] = None
    renamed, wanted = list(names), set(inputs)
    numbered = wanted.intersection(exported).difference(map(_as_input, names))
    if numbered and [name for name in exported if name in wanted] == list(inputs):
        renamed = list(exported)
    spare = [name for name in inputs if re.fullmatch("variable[0-9]+", name) and name not in names]
    if len(spare) == 1 and "variable" in names and "variable" not in inputs:
        renamed[names.index("variable")] = spare[0]
    return renamed
