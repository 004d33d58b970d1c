"""The safetensors container of every binary file and message: versioned, checksummed, atomic.

The layout is read and written here because the `safetensors` package gives no metadata for bytes
in memory, copies every array, and orders its header at random. The tests hold the two together.
"""

import hashlib
import json
import math
import os
import re
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .._errors import FormatError, UnsupportedError
from .files import Buffer, StrPath, write_atomically
from .limits import LimitError, check_limit, known_size, read_rest
from .record import Record

_NUMPY_CODES = {
    np.dtype(name): code
    for name, code in {
        **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
        **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
        **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
        "bool": "BOOL",
        "complex64": "C64",
    }.items()
}
_NUMPY_DTYPES = {code: dtype for dtype, code in _NUMPY_CODES.items()}
_ITEM_SIZES = {code: dtype.itemsize for code, dtype in _NUMPY_DTYPES.items()}
_ITEM_SIZES |= {"F8_E4M3": 1, "F8_E5M2": 1, "BF16": 2}
DTYPE_NAMES = {code: dtype.name for code, dtype in _NUMPY_DTYPES.items()}
DTYPE_NAMES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "BF16": "bfloat16"}

_MAX_HEADER = 100_000_000  # the limit of the safetensors format
_MAX_DIMS = 32
_REMEDY = "Get it again from its source."


class RawArray(NamedTuple):
    """An array as it is stored, which serves for the dtypes that numpy lacks too."""

    code: str
    shape: tuple[int, ...]
    data: memoryview


Arrays = Mapping[str, NDArray[Any] | RawArray]


def as_raw(name: str, array: NDArray[Any] | RawArray) -> RawArray:
    if isinstance(array, RawArray):
        return array
    if array.dtype not in _NUMPY_CODES:
        raise UnsupportedError(f"{name!r} has dtype {array.dtype}, which safetensors cannot hold")
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return RawArray(_NUMPY_CODES[array.dtype], array.shape, data.data)


def _checksum(fields: Mapping[str, str], entries: Mapping[str, RawArray]) -> str:
    """Covers the content and not its arrangement, so any safetensors writer may copy a file."""
    names = sorted(entries)
    outline = [
        {name: value for name, value in fields.items() if name != "checksum"},
        [[name, entries[name].code, entries[name].shape] for name in names],
    ]
    digest = hashlib.sha256(json.dumps(outline, sort_keys=True, separators=(",", ":")).encode())
    for name in names:
        digest.update(entries[name].data)
    return digest.hexdigest()


def _chunks(
    format: str, version: int, fields: Mapping[str, str], arrays: Arrays
) -> tuple[list[Buffer], str]:
    entries = {name: as_raw(name, array) for name, array in arrays.items()}
    metadata = {"format": format, "version": str(version), **dict(sorted(fields.items()))}
    checksum = metadata["checksum"] = _checksum(metadata, entries)
    # With the widest elements first, every array is aligned.
    names = sorted(entries, key=lambda name: (-_ITEM_SIZES[entries[name].code], name))
    header: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for name in names:
        code, shape, data = entries[name]
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [end, end + len(data)]}
        end += len(data)
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return [len(text).to_bytes(8, "little"), text, *(entries[n].data for n in names)], checksum


def pack(format: str, version: int, fields: Mapping[str, str], arrays: Arrays) -> bytes:
    """A container as bytes. The same content always gives the same bytes."""
    return b"".join(_chunks(format, version, fields, arrays)[0])


def write_container(
    path: StrPath,
    format: str,
    version: int,
    fields: Mapping[str, str],
    arrays: Arrays,
    *,
    private: bool = False,
) -> str:
    """Write a container with no copy of its arrays, and return its checksum."""
    chunks, checksum = _chunks(format, version, fields, arrays)
    write_atomically(path, chunks, private=private)
    return checksum


def _are_sizes(values: object) -> bool:
    return isinstance(values, list) and all(type(v) is int and v >= 0 for v in values)


def _header_length(start: bytes, origin: str) -> int:
    """From the first 9 bytes or more."""
    length = int.from_bytes(start[:8], "little")
    if start[8:9] != b"{" or length > _MAX_HEADER:
        raise FormatError(
            f"{origin} is {'not' if start else 'empty, and so not'} in the safetensors format. "
            "Give what `save` or `to_bytes` wrote."
        )
    check_limit("max_header_bytes", length, f"{origin} has a header of {length} bytes")
    return length


class Container(Record):
    """Bytes whose layout has been checked, with typed access that names whatever is wrong.

    Given `size`, `data` is only the header of that many bytes, and the arrays cannot be read.
    """

    def __init__(self, data: Buffer, origin: str, size: int | None = None) -> None:
        if not isinstance(data, Buffer):
            raise TypeError(f"expected bytes, not {type(data).__name__}; `load` reads a path")
        super().__init__({}, origin, remedy=_REMEDY)
        data = memoryview(data).cast("B")
        size = size or len(data)
        check_limit("max_file_bytes", size, f"{origin} has {size} bytes")
        header, body = self._split(data)
        room = size - (len(data) - len(body))
        self.fields = header.pop("__metadata__", {})
        if not isinstance(self.fields, dict) or not all(
            isinstance(value, str) for value in self.fields.values()
        ):
            raise self.error("__metadata__", "is not a map of strings")
        self._entries: dict[str, RawArray] = {}
        self.offsets: dict[str, int] = {}  # of each array from the end of the header, in order
        end = 0
        for start, stop, name in sorted(self._span(name, item) for name, item in header.items()):
            if start != end:
                raise self.error(name, f"starts at byte {start} of the data, not at {end}")
            if stop > room:
                raise self.error(name, f"is cut short by {stop - room} bytes")
            item, end = header[name], stop
            self.offsets[name] = start
            self._entries[name] = RawArray(item["dtype"], tuple(item["shape"]), body[start:stop])
        if end != room:
            raise FormatError(f"{origin} has {room - end} bytes past its end. {_REMEDY}")

    def _split(self, data: memoryview) -> tuple[dict[str, Any], memoryview]:
        length = _header_length(bytes(data[:9]), self.origin)
        if 8 + length > len(data):
            raise self.error("header", f"is cut short by {8 + length - len(data)} bytes")
        try:
            return json.loads(str(data[8 : 8 + length], "utf-8")), data[8 + length :]
        except (ValueError, RecursionError):
            raise self.error("header", "is not valid JSON") from None

    def _span(self, name: str, item: object) -> tuple[int, int, str]:
        if not isinstance(item, dict):
            raise self.error(name, "does not describe an array")
        code, shape, offsets = (item.get(key, ()) for key in ("dtype", "shape", "data_offsets"))
        if not isinstance(code, str) or code not in _ITEM_SIZES:
            raise self.error(name, f"has the unknown dtype {reprlib.repr(code)}")
        # An empty array has no bytes to limit its other axes, so they get a limit of their own.
        if not _are_sizes(shape) or len(shape) > _MAX_DIMS or math.prod(filter(None, shape)) >> 48:
            raise self.error(name, f"has the impossible shape {reprlib.repr(shape)}")
        size = math.prod(shape) * _ITEM_SIZES[code]
        if not _are_sizes(offsets) or len(offsets) != 2 or offsets[1] - offsets[0] != size:
            raise self.error(name, f"needs {size} bytes but has offsets {reprlib.repr(offsets)}")
        return offsets[0], offsets[1], name

    def expect(self, format: str, version: int) -> None:
        """Refuse another format, or a version past `version`."""
        found = self.fields.get("format")
        if found != format:
            kind = "no 'format' field" if found is None else f"the format {reprlib.repr(found)}"
            raise FormatError(f"{self.origin} has {kind}, where {format!r} is needed.")
        self.check_version(format, version)

    def verify(self) -> None:
        """Refuse content that does not match its checksum."""
        if self.checksum != _checksum(self.fields, self._entries):
            raise self.error("checksum", "does not match the content, which has been altered")

    @property
    def names(self) -> Collection[str]:
        """The names of the arrays."""
        return self._entries.keys()

    @property
    def checksum(self) -> str:
        return self.text("checksum")

    def text(self, name: str) -> str:
        return self.get(name, str)

    def _whole_number(self, name: str) -> int:
        """Every field of a container is text."""
        digits = (text := self.text(name)).removeprefix("-")
        if not (digits.isascii() and digits.isdigit() and len(digits) < 4000):
            raise self.error(name, f"is {reprlib.repr(text)}, not an integer")
        return int(text)

    def hex(self, name: str) -> bytes:
        text = self.text(name)
        try:
            return bytes.fromhex(text)
        except ValueError:
            raise self.error(name, "is not hexadecimal") from None

    def json(self, name: str) -> Any:
        text = self.text(name)
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            raise self.error(name, "is not valid JSON") from None

    def raw(self, name: str) -> RawArray:
        if name not in self._entries:
            raise self.error(name, "is missing")
        return self._entries[name]

    def shape(self, name: str) -> tuple[int, ...]:
        return self.raw(name).shape

    def array(
        self,
        name: str,
        dtype: DTypeLike | tuple[DTypeLike, ...] | None = None,
        shape: tuple[int | None, ...] | None = None,
    ) -> NDArray[Any]:
        """A read-only view, given its dtype or dtypes and its shape, where None is any size."""
        entry = self.raw(name)
        allowed: Collection[str] = _NUMPY_DTYPES
        if dtype is not None:
            options: tuple[Any, ...] = dtype if isinstance(dtype, tuple) else (dtype,)
            allowed = [_NUMPY_CODES[np.dtype(option)] for option in options]
        if entry.code not in allowed:
            raise self.error(name, f"has dtype {entry.code}, not {' or '.join(allowed)}")
        if shape is not None and (
            len(shape) != len(entry.shape)
            or any(size not in (None, got) for size, got in zip(shape, entry.shape, strict=True))
        ):
            raise self.error(name, f"has shape {entry.shape}, not {shape}".replace("None", "any"))
        view = np.frombuffer(entry.data.toreadonly(), _NUMPY_DTYPES[entry.code])
        return np.require(view, requirements="A").reshape(entry.shape)


Screen = Callable[[Container], object]
"""Refuses a container by its header alone, before its arrays are read or hashed."""


class LayoutError(FormatError):
    """The bytes are no whole container: they are cut, or are something else, such as a web page."""


def peek(data: Buffer, origin: str = "the data") -> Container:
    """Check the layout only, at a cost that does not grow with the arrays."""
    try:
        return Container(data, origin)
    except LimitError:
        raise
    except FormatError as error:
        raise LayoutError(*error.args) from None


def unpack(
    data: Buffer,
    format: str,
    version: int,
    *,
    origin: str = "the data",
    screen: Screen | None = None,
) -> Container:
    """Check the layout, the format, the version and the checksum."""
    container = peek(data, origin)
    container.expect(format, version)
    if screen:
        screen(container)
    container.verify()
    return container


def read_container(
    path: StrPath, format: str, version: int, *, screen: Screen | None = None
) -> Container:
    """`unpack` for a file, which is read whole only if its header gives no cause to refuse it."""
    origin = repr(os.fspath(path))
    with Path(path).open("rb") as file:
        start = file.read(9)
        start += file.read(max(_header_length(start, origin) - 1, 0))
        if size := known_size(file):
            outline = Container(start, origin, size)
            outline.expect(format, version)
            if screen:
                screen(outline)
        data = read_rest(file, "max_file_bytes", origin, start)
    return unpack(data, format, version, origin=origin, screen=screen)


Content = tuple[dict[str, str], Arrays]
"""The fields and the arrays of a container."""


class Message(ABC):
    """Something that is safe to send, and so may be pickled too."""

    _FORMAT: ClassVar[str]
    _VERSION: ClassVar[int] = 1

    @abstractmethod
    def _store(self) -> Content: ...

    @classmethod
    @abstractmethod
    def _restore(cls, container: Container) -> Self: ...

    def to_bytes(self) -> bytes:
        """The content of the file that `save` writes."""
        return pack(self._FORMAT, self._VERSION, *self._store())

    @classmethod
    def from_bytes(cls, data: Buffer) -> Self:
        return cls._restore(unpack(data, cls._FORMAT, cls._VERSION))

    def save(self, path: StrPath) -> None:
        write_container(path, self._FORMAT, self._VERSION, *self._store())

    @classmethod
    def load(cls, path: StrPath) -> Self:
        return cls._restore(read_container(path, cls._FORMAT, cls._VERSION))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self).from_bytes, (self.to_bytes(),)


def read_fingerprint(container: Container) -> str:
    """The name of the key that a message belongs with."""
    if not re.fullmatch("[0-9a-f]{16}", fingerprint := container.text("fingerprint")):
        raise container.error("fingerprint", "is not 16 hexadecimal digits")
    return fingerprint
