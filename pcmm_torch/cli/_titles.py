"""Matches columns by their names in CSV headers, so that another order gives no wrong result."""

import hashlib

from .data.sources import Source

TITLE_BYTES = 8

Titles = tuple[bytes, ...] | None
"""A short hash of each column's name. It is no secret from one who can guess the name."""


def titles_of(source: Source) -> Titles:
    if source.table is None or source.table.names is None:
        return None
    names = (" ".join(name.casefold().split()) for name in source.table.names)
    return tuple(hashlib.sha256(name.encode()).digest()[:TITLE_BYTES] for name in names)


def order_by_title(titles: Titles, name: str, wanted: Titles, other: str) -> list[int] | None:
    """The order that gives `titles` as `wanted`, or None if the columns are to stay as they are."""
    if titles is None or wanted is None:
        return None
    places = {title: column for column, title in enumerate(titles)}
    moved = [i for i, title in enumerate(wanted) if title != titles[i] and title in places]
    if not moved:
        return None
    if len(places) == len(titles) and places.keys() == set(wanted):
        return [places[title] for title in wanted]
    raise ValueError(
        f"column {moved[0] + 1} of {other} has the name of column {places[wanted[moved[0]]] + 1} "
        f"of {name}, but the other names do not pair up. Give both the same names."
    )
