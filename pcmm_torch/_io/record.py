"""JSON objects from a file or a peer, with typed access that names whatever is wrong."""

import json
import reprlib
from collections.abc import Collection
from typing import Any, NoReturn, Self, TypeVar

from .._errors import FormatError

REMEDY = "Get the bundle again from its source, or export it again."

_T = TypeVar("_T")
_KINDS = {str: "text", int: "an integer", bool: "true or false", list: "a list", dict: "an object"}


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("a name appears twice in one object")
    return fields


def _no_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


class Record:
    """One JSON object. `path` is its place in the whole, such as `layers[2].`."""

    def __init__(
        self, fields: dict[str, Any], origin: str, path: str = "", remedy: str = REMEDY
    ) -> None:
        self.fields, self.origin, self._path, self._remedy = fields, origin, path, remedy

    @classmethod
    def parse(cls, text: str | bytes, origin: str) -> Self:
        try:
            fields = json.loads(text, object_pairs_hook=_unique, parse_constant=_no_constant)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{origin} is not valid JSON ({error}). {REMEDY}") from None
        if not isinstance(fields, dict):
            raise FormatError(f"{origin} is not a JSON object. {REMEDY}")
        return cls(fields, origin)

    def error(self, name: str, problem: str) -> FormatError:
        return FormatError(
            f"in {self.origin}, {(self._path + name)[:200]!r} {problem}. {self._remedy}"
        )

    def _checked(self, name: str, value: object, kind: type[_T]) -> _T:
        if type(value) is not kind:
            raise self.error(name, f"is {reprlib.repr(value)}, not {_KINDS[kind]}")
        return value

    def get(self, name: str, kind: type[_T]) -> _T:
        if name not in self.fields:
            raise self.error(name, "is missing")
        return self._checked(name, self.fields[name], kind)

    def _whole_number(self, name: str) -> int:
        return self.get(name, int)

    def integer(self, name: str, low: int, high: int) -> int:
        if not low <= (value := self._whole_number(name)) <= high:
            raise self.error(
                name, f"is {reprlib.repr(value)}, not from {low} to {reprlib.repr(high)}"
            )
        return value

    def check_version(self, format: str, newest: int) -> None:
        if (version := self.integer("version", 1, 2**31)) > newest:
            raise FormatError(
                f"{self.origin} has version {version} of {format!r}, and this release reads up to "
                f"version {newest}. Upgrade pcmm-torch."
            )

    def choice(self, name: str, options: Collection[str]) -> str:
        if (text := self.get(name, str)) not in options:
            raise self.error(name, f"is {reprlib.repr(text)}, not one of {', '.join(options)}")
        return text

    def list_of(self, name: str, kind: type[_T]) -> list[_T]:
        return [self._checked(f"{name}[{i}]", v, kind) for i, v in enumerate(self.get(name, list))]

    def map_of(self, name: str, kind: type[_T]) -> dict[str, _T]:
        return {k: self._checked(f"{name}.{k}", v, kind) for k, v in self.get(name, dict).items()}

    def record(self, name: str) -> "Record":
        return Record(self.get(name, dict), self.origin, f"{self._path}{name}.")

    def records(self, name: str) -> list["Record"]:
        items = enumerate(self.list_of(name, dict))
        return [Record(item, self.origin, f"{self._path}{name}[{i}].") for i, item in items]
