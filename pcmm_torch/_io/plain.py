"""Plain numbers as callers give them, brought to numpy with no loss."""

import contextlib
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._errors import RangeError, UnsupportedError
from .extras import is_tensor

Integers = NDArray[Any]
"""int64, or Python integers in an array of objects where they need not fit."""

Floats = NDArray[np.float64]

Dtype = Literal["int64", "float32", "float64"]
"""What a tensor decrypts to. A result takes the latest in this list of those of its operands."""

INT64_MAX = 2**63 - 1


class DtypeError(UnsupportedError, TypeError):
    """A plain operand is of a type that has no exact place in the operation."""


class Plain(NamedTuple):
    """An operand's values, and the dtype that a result inherits from it."""

    values: NDArray[Any]
    dtype: Dtype

    @property
    def is_integer(self) -> bool:
        return self.dtype == "int64"


def widest(*dtypes: Dtype) -> Dtype:
    return "float64" if "float64" in dtypes else "float32" if "float32" in dtypes else "int64"


@contextlib.contextmanager
def torch_memory() -> Iterator[None]:
    """Raise `MemoryError` where torch runs out of memory, which it calls a `RuntimeError`."""
    try:
        yield
    except RuntimeError as error:
        if "DefaultCPUAllocator" in str(error) or "bad_alloc" in str(error):
            raise MemoryError(str(error)) from None
        raise


def is_masked(value: object) -> bool:
    """Whether it has masked entries. Most runs have no other cause to import `numpy.ma`."""
    return hasattr(value, "_mask") and np.ma.is_masked(value)


def to_numpy(value: Any, what: str) -> NDArray[Any]:
    """Real numbers of any origin as an array, without a copy where possible."""
    if is_tensor(value):
        if value.is_meta or value.is_quantized or value.is_nested:
            raise DtypeError(f"{what} must be an ordinary tensor, not meta, quantized or nested")
        with torch_memory():
            tensor = value.detach().cpu().to_dense()
            if tensor.is_floating_point() and tensor.itemsize < 4:
                tensor = tensor.float()
        array: NDArray[Any] = tensor.numpy(force=True)
    elif is_masked(value):
        raise DtypeError(f"{what} has masked entries; fill them first")
    else:
        array = np.asarray(value)
        if array.size and array.dtype.kind == "f" and isinstance(value, list | tuple):
            # numpy turns a list that mixes negative integers with huge ones into floats.
            objects = np.array(value, dtype=object)
            array = objects if _all_integers(objects) else array
    if array.dtype.kind not in "biuf" and not (array.dtype == object and _all_integers(array)):
        raise DtypeError(
            f"{what} must hold integers or real numbers, but it is a {type(value).__name__} of "
            f"dtype {array.dtype}"
        )
    return array


def has_no_dtype(value: object) -> bool:
    """Whether these are Python's own numbers, whose types may depend on their values.

    A sensor may give 0 and then 0.4, so such types must decide nothing that is public.
    """
    is_python = isinstance(value, list | tuple | range | int | float)
    return is_python and not isinstance(value, np.generic)


def _all_integers(objects: NDArray[Any]) -> bool:
    return all(isinstance(item, int | np.integer) for item in objects.flat)


def to_plain(value: object, what: str) -> Plain:
    """Integers as `Integers`, and anything else as finite float64."""
    array = to_numpy(value, what)
    if array.dtype.kind != "f":
        return Plain(widen(array), "int64")
    if not (finite := np.isfinite(array)).all():
        raise RangeError(
            f"{what} holds NaN or infinity{describe_index(first_index(~finite))}, and only finite "
            "numbers can be used. Replace it first, for instance with torch.nan_to_num."
        )
    # As in torch, Python's floats have no width of their own.
    double = array.itemsize >= 8 and (is_tensor(value) or isinstance(value, np.ndarray))
    return Plain(array.astype(np.float64, copy=False), "float64" if double else "float32")


def widen(array: NDArray[Any]) -> Integers:
    """Whole numbers of any dtype as `Integers`."""
    if array.dtype.kind in "bi" or peak(array) <= INT64_MAX:
        return array.astype(np.int64, copy=False)
    return np.array([int(item) for item in array.flat], dtype=object).reshape(array.shape)


def peak(array: NDArray[Any]) -> int:
    """The largest magnitude among whole numbers. `abs` would wrap at a dtype's least value."""
    return max(int(array.max()), -int(array.min())) if array.size else 0


def first_index(mask: NDArray[np.bool_]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(mask), np.shape(mask))))


def describe_index(index: tuple[int, ...]) -> str:
    return f" at index {list(index)}" if index else ""


def check_integer(name: str, value: object, low: int, high: int) -> int:
    """An option that must be a whole number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer from {low} to {high}, not {value!r}")
    if not low <= value <= high:
        raise ValueError(f"{name} must be from {low} to {high}, not {value}")
    return int(value)
