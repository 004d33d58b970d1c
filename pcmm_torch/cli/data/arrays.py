"""Reads .npy and .npz files through numpy, with nothing unpickled."""

import contextlib
import math
import warnings
import zipfile
from collections.abc import Iterator
from typing import IO, Any

from numpy.lib import format as npy
from numpy.typing import NDArray

from ..._errors import FormatError, PcmmError
from ..._io.limits import check_limit


@contextlib.contextmanager
def reading(name: str, kind: str) -> Iterator[None]:
    """Names the file in whatever a library raises, and drops its warnings about metadata."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (PcmmError, ImportError, MemoryError):
        raise
    except Exception as error:  # parsers raise many kinds
        raise FormatError(f"{name} {kind} ({str(error)[:200]}). Save it again.") from None


def read_npy(stream: IO[bytes], size: int, name: str, values_before: int = 0) -> NDArray[Any]:
    """Booleans, integers, floats or text. The header is checked before any more is read."""
    with reading(name, "is not a .npy file"):
        old = npy.read_magic(stream) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(stream)
        if dtype.kind not in "biufU" or not dtype.itemsize:
            found = "Python objects, which are never unpickled" if dtype.hasobject else dtype
            raise FormatError(f"{name} holds {found!s:.80}. Save it as plain integers or floats.")
        check_limit("max_dimensions", len(shape), f"{name} has {len(shape)} axes")
        if min(shape, default=0) < 0:
            raise ValueError(f"it has the impossible shape {shape}")
        count = values_before + math.prod(filter(None, shape))
        check_limit("max_elements", count, f"{name} makes {count} values", "Split the file")
        if (extra := size - stream.tell() - math.prod(shape) * dtype.itemsize) > 0:
            raise FormatError(f"{name} has {extra} bytes after its array. Save only one.")
        if extra:
            raise FormatError(f"{name} is cut short by {-extra} bytes. Save it again.")
        stream.seek(0)
        array: NDArray[Any] = npy.read_array(stream, allow_pickle=False)
    return array.astype(dtype.newbyteorder("="), copy=False)


def read_npz(archive: zipfile.ZipFile, name: str) -> dict[str, NDArray[Any]]:
    """The arrays by name, in the order in which they were saved."""
    if {"format.npy", "shape.npy", "data.npy"} <= {*archive.namelist()}:
        raise FormatError(f"{name} is a sparse matrix. Save it dense, or weights as Matrix Market.")
    arrays, count = dict[str, NDArray[Any]](), 0
    for member in archive.infolist():
        if (key := member.filename.removesuffix(".npy")) in arrays:
            raise FormatError(f"{name} has two arrays named {key[:80]!r}. Save it again.")
        with archive.open(member) as stream:
            arrays[key] = read_npy(stream, member.file_size, f"{key[:80]!r} in {name}", count)
        count += arrays[key].size
    return arrays
