"""What a bundle records for its users: the features' names, the classes' names, and how an image
is prepared. It is in the metadata of `client.onnx`, so the bundle's digest covers it.
"""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from onnx import ModelProto

from ..._io.record import Record

Label = str | int

_KEY = "pcmm.legend"


def _is_number(value: object, above: float = -math.inf) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and above < value < 1e300


def _are_numbers(values: object, above: float = -math.inf) -> bool:
    sized = isinstance(values, list) and len(values) in (1, 3, 4)
    return sized and all(_is_number(value, above) for value in values)  # type: ignore[attr-defined]


_PIXELS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "divide_by": ("a number above 0", lambda value: _is_number(value, 0)),
    "mean": ("1, 3 or 4 numbers", _are_numbers),
    "std": ("1, 3 or 4 numbers above 0", lambda values: _are_numbers(values, 0)),
    "channels": ("'first' or 'last'", lambda value: value in ("first", "last")),
    "background": ("an integer from 0 to 255", lambda v: type(v) is int and 0 <= v <= 255),
    **dict.fromkeys(("resize", "invert", "bgr"), ("true or false", lambda v: type(v) is bool)),
}


def pixels_problem(pixels: Mapping[str, object]) -> str | None:
    for name, value in pixels.items():
        if name not in _PIXELS:
            return f"has {name[:40]!r}, which is none of {', '.join(_PIXELS)}"
        if not _PIXELS[name][1](value):
            return f"has {name}={value!r:.60}, which is not {_PIXELS[name][0]}"
    return None


class Legend(NamedTuple):
    """`classes` is by output. `by_row` says that no sample's result depends on another sample."""

    features: Sequence[str]
    classes: Mapping[str, Sequence[Label]]
    pixels: Mapping[str, Any]
    by_row: bool

    @classmethod
    def of(cls, model: ModelProto) -> Self:
        text = next((entry.value for entry in model.metadata_props if entry.key == _KEY), None)
        if text is None:
            return cls((), {}, {}, False)
        record = Record.parse(text, "the legend of the client half")
        classes, pixels = record.map_of("classes", list), record.get("pixels", dict)
        if not all(type(label) in (str, int) for labels in classes.values() for label in labels):
            raise record.error("classes", "are not text or integers")
        if problem := pixels_problem(pixels):
            raise record.error("pixels", problem)
        return cls(record.list_of("features", str), classes, pixels, record.get("by_row", bool))

    def add_to(self, model: ModelProto) -> None:
        model.metadata_props.add(key=_KEY, value=json.dumps(self._asdict(), separators=(",", ":")))
