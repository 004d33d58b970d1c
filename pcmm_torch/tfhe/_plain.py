"""Checks the plain integers that callers give, as values, operands and options."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .._errors import RangeError
from .._io.limits import check_shape

MAX_BITS = 64

Plain = int | torch.Tensor | NDArray[Any] | Sequence[Any]


def plain_integers(values: object, bits: int = MAX_BITS) -> NDArray[Any]:
    """An array of Python integers, each of them below 2**bits in magnitude."""
    check_shape(getattr(values, "shape", ()), "the plain tensor")
    if isinstance(values, torch.Tensor):
        if values.is_floating_point() or values.is_complex():
            raise _not_integers(str(values.dtype))
        values = values.detach().cpu().to_dense().numpy()
    if not isinstance(values, int | float | np.generic | np.ndarray | list | tuple | range):
        raise _not_integers(type(values).__name__)
    array = np.array(values, dtype=object)
    for index, value in np.ndenumerate(array):
        if not isinstance(value, int | np.integer | np.bool_):
            raise _not_integers(type(value).__name__)
        array[index] = value = int(value)
        if (needed := value.bit_length()) > bits:
            shown = f"the value {value}" if needed <= MAX_BITS else "the value"
            where = f" at index {index}" if index else ""
            remedy = f"Pass bits={needed} or more" if needed <= MAX_BITS else "Scale it down"
            raise RangeError(f"{shown}{where} needs {needed} bits, over {bits}. {remedy}.")
    return array


def _not_integers(found: str) -> TypeError:
    return TypeError(
        f"expected integers in a tensor, an array or lists of one shape, not {found}. Reals must "
        "be scaled and rounded first, as in `(x * 15).round().long()`."
    )
