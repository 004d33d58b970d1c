"""Reads .npy and .npz files, with nothing unpickled."""

import io
import math
import tokenize
import warnings
import zipfile
import zlib
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from ..._errors import FormatError
from ..._io.limits import check_limit

NPY_MAGIC = b"\x93NUMPY"
ZIP_MAGIC = b"PK\x03\x04", b"PK\x05\x06"


def read_npy(data: bytes, name: str) -> NDArray[Any]:
    """An array of booleans, integers, floats or text, in this machine's byte order."""
    return _read_array(io.BytesIO(data), len(data), name, 0)


def _read_header(stream: IO[bytes], name: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    npy = np.lib.format
    try:
        with warnings.catch_warnings(action="ignore"):  # about files from Python 2
            first = npy.read_magic(stream) == (1, 0)
            return (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(stream)
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise FormatError(
            f"{name} is not a .npy file ({str(error)[:100]}). Save it again with numpy.save."
        ) from None


def _read_array(stream: IO[bytes], size: int, name: str, values_before: int) -> NDArray[Any]:
    """The array in a stream of `size` bytes. Its header is checked before any more is read."""
    shape, fortran_order, dtype = _read_header(stream, name)
    if dtype.hasobject:
        raise FormatError(
            f"{name} holds Python objects, which are never unpickled. Save it as numbers, for "
            "instance with array.astype(float)."
        )
    if dtype.kind not in "biufU" or not dtype.itemsize:
        raise FormatError(
            f"{name} has the dtype {str(dtype)[:80]}. Save it as plain integers or floats."
        )
    check_limit("max_dimensions", len(shape), f"{name} has {len(shape)} axes")
    if min(shape, default=0) < 0:
        raise FormatError(f"{name} has the impossible shape {shape}. Save it again.")
    count = values_before + math.prod(filter(None, shape))
    check_limit("max_elements", count, f"{name} makes {count} values", "Split the file")
    needed = math.prod(shape) * dtype.itemsize
    if (extra := size - stream.tell() - needed) > 0:
        raise FormatError(
            f"{name} has {extra} bytes after its array, as when several are saved to one file. "
            "Stack them, and save the result."
        )
    if extra:
        raise FormatError(f"{name} is cut short by {-extra} bytes. Save it again.")
    array = np.frombuffer(stream.read(needed), dtype).astype(dtype.newbyteorder("="))
    return array.reshape(shape, order="F" if fortran_order else "C")


def read_npz(data: bytes, name: str) -> dict[str, NDArray[Any]]:
    """The arrays by name, in the order in which they were saved."""
    arrays: dict[str, NDArray[Any]] = {}
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            members = archive.infolist()
            if not members or not all(member.filename.endswith(".npy") for member in members):
                raise FormatError(
                    f"{name} is a workbook, a checkpoint or another zip file, not an .npz of "
                    "arrays. Save its numbers as CSV or .npy."
                )
            size = sum(member.file_size for member in members)
            check_limit("max_file_bytes", size, f"{name} unpacks to {size} bytes")
            count = 0
            for member in members:
                key = member.filename.removesuffix(".npy")
                if key in arrays:
                    raise FormatError(f"{name} has two arrays named {key[:80]!r}. Save it again.")
                with archive.open(member) as stream:
                    title = f"{key[:80]!r} in {name}"
                    arrays[key] = _read_array(stream, member.file_size, title, count)
                count += arrays[key].size
    except FormatError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise FormatError(f"{name} is not a whole .npz file ({error}). Save it again.") from None
    return arrays
