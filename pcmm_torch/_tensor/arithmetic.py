"""Elementwise arithmetic and batch norm on encrypted tensors, carrying the scale and the bound."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._io.limits import describe_integer
from .._io.plain import (
    INT64_MAX,
    Dtype,
    Floats,
    Integers,
    peak,
    to_plain,
    widen,
    widest,
)
from .scales import (
    MAX_MULTIPLIER,
    ScaleError,
    checked_scale,
    common_scale,
    compact,
    describe_scale,
    multiplier_for,
    round_to_scale,
)
from .tensor import EncryptedTensor, implements, require_encrypted, unsupported


def _broadcast(x: EncryptedTensor, shape: tuple[int, ...]) -> EncryptedTensor:
    if shape == x.shape or not shape:
        return x
    try:
        target = np.broadcast_shapes(x.shape, shape)
    except ValueError:
        raise ValueError(
            f"the shapes {tuple(x.shape)} and {tuple(shape)} do not broadcast together"
        ) from None
    return x if target == x.shape else x._picked(np.broadcast_to(x._positions, target))


def _spread(values: NDArray[Any], x: EncryptedTensor) -> NDArray[Any]:
    """One value for each ciphertext."""
    return np.broadcast_to(values, x.shape).ravel()


def multiply_integers(x: EncryptedTensor, factors: Integers) -> EncryptedTensor:
    x._checked(max(x.bound, 1) * peak(factors), f"multiplying by {describe_integer(peak(factors))}")
    x = _broadcast(x, factors.shape)
    if np.all(factors == 1):
        return x._with(x._cipher)  # no longer fresh, or its bytes would show the factor to be 1
    if np.all(factors == -1):
        return _negate(x)
    cipher = x._scheme.multiply(x._cipher, _spread(factors, x))
    return x._with(cipher, bound=x.bound * peak(factors))


def rescale(x: EncryptedTensor, scale: Floats, dtype: Dtype = "float32") -> EncryptedTensor:
    """The same integers in other units."""
    return x._with(x._cipher, scale=checked_scale(scale), dtype=dtype)


def add_plain(x: EncryptedTensor, values: Integers | Floats, dtype: Dtype) -> EncryptedTensor:
    x = _broadcast(x, values.shape)
    integers = round_to_scale(values, x._scale)
    largest = peak(integers)
    bound = x._checked(x.bound + largest, "adding a plain value")
    cipher = x._scheme.add_plain(x._cipher, _spread(integers, x), largest) if largest else x._cipher
    return x._with(cipher, bound=bound, dtype=dtype)


def refined_for(
    x: EncryptedTensor, values: Integers | Floats, *, bits: int | None = None
) -> EncryptedTensor:
    """An exact `x` in steps fine enough for `values` to be added. Any other is left as it is.

    Floats were rounded when they were encrypted, so rounding an addend to their step costs no more
    than that. With `bits`, the addend is a bias, and needs only the precision of the weights.
    """
    if not x._exact or not values.size or (values.dtype.kind != "f" and x._dtype == "int64"):
        return x
    with np.errstate(over="ignore"):
        steps = values.astype(np.float64) / x._scale
    largest = float(np.abs(steps).max())
    if bits is None:
        multiplier = multiplier_for(steps, min(largest, 1.0) / 2**20, 2**20)
    else:
        multiplier = multiplier_for(steps, largest / 2**bits, MAX_MULTIPLIER)
    if multiplier == 1:
        return x
    x._checked(max(x.bound, 1) * multiplier, "adding a fraction of a step without rounding it")
    return rescale(multiply_integers(x, widen(np.array(multiplier))), x._scale / multiplier)


def add_exactly(x: EncryptedTensor, values: Integers | Floats, dtype: Dtype) -> EncryptedTensor:
    return add_plain(refined_for(x, values), values, dtype)


def try_aligning(x: EncryptedTensor, axes: tuple[int, ...]) -> EncryptedTensor | None:
    """The same values with one scale along `axes`, if that can be exact."""
    scale = x._scale.reshape((1,) * (x.ndim - x._scale.ndim) + x._scale.shape)
    if all(scale.shape[axis] == 1 for axis in axes):
        return x
    if not x.numel():
        return x._with(x._cipher, scale=compact(scale.min(axes, keepdims=True)))
    if (common := common_scale(scale, axes)) is None:
        return None
    x = multiply_integers(x, common[1])
    return x._with(x._cipher, scale=checked_scale(common[0]))


def aligned(x: EncryptedTensor, axes: tuple[int, ...]) -> EncryptedTensor:
    """Prepare values to be summed along `axes`."""
    if (result := try_aligning(x, axes)) is None:
        raise ScaleError(
            f"the values to be summed have different scales ({describe_scale(x._scale)}) that are "
            "not in a small whole-number ratio. Make the layer with from_float(..., "
            "input_scale=enc.scale), which folds them into its weights, or encrypt with a single "
            "max_abs."
        )
    return result


def _on_one_scale(
    a: EncryptedTensor, b: EncryptedTensor
) -> tuple[EncryptedTensor, EncryptedTensor]:
    if np.array_equal(a._scale, b._scale):
        return a, b
    if not a.bound or not b.bound or not a.numel():  # zeros are in any units
        scale = a._scale if a.bound else b._scale
        return a._with(a._cipher, scale=scale), b._with(b._cipher, scale=scale)
    if (common := common_scale(np.stack(np.broadcast_arrays(a._scale, b._scale)), (0,))) is None:
        raise ScaleError(
            f"tensors of scales {describe_scale(a._scale)} and {describe_scale(b._scale)} cannot "
            "be added exactly, as those are not in a small whole-number ratio. Encrypt both with "
            "the same max_abs and bits, or add them after decrypting."
        )
    scale = checked_scale(common[0])
    a, b = multiply_integers(a, common[1][0, ...]), multiply_integers(b, common[1][1, ...])
    return a._with(a._cipher, scale=scale), b._with(b._cipher, scale=scale)


@implements("neg", "negative")
def _negate(input: EncryptedTensor) -> EncryptedTensor:
    return input._with(input._scheme.negate(input._cipher))


@implements("positive")
def _positive(input: EncryptedTensor) -> EncryptedTensor:
    return input


def _combine(left: object, right: object, sign: int, alpha: float) -> EncryptedTensor:
    """left + sign × alpha × right, where at least one of the two is encrypted."""
    if not isinstance(right, EncryptedTensor):
        assert isinstance(left, EncryptedTensor)
        if alpha != 1:
            raise unsupported("alpha= with a plain operand (multiply that operand instead)")
        values, dtype = to_plain(right, "the plain operand")
        if sign < 0 and dtype == "int64" and peak(values) > INT64_MAX:
            values = values.astype(object)  # int64 has no negative of its least value
        return add_exactly(left, np.asarray(values * sign, values.dtype), dtype)
    term = right * (sign * alpha)
    if not isinstance(left, EncryptedTensor):
        return add_exactly(term, *to_plain(left, "the plain operand"))
    left._require_same_key(term)
    a = _broadcast(left, term.shape)
    a, b = _on_one_scale(a, _broadcast(term, a.shape))
    bound = a._checked(a.bound + b.bound, "this sum")
    total = a._with(a._scheme.add(a._cipher, b._cipher), bound=bound, dtype=b._dtype)
    return total._marked(exact=a._exact and b._exact)


@implements("add")
def _add(input: object, other: object, *, alpha: float = 1) -> EncryptedTensor:
    return _combine(input, other, 1, alpha)


@implements("sub", "subtract")
def _subtract(input: object, other: object, *, alpha: float = 1) -> EncryptedTensor:
    return _combine(input, other, -1, alpha)


def _signed(x: EncryptedTensor, values: Floats) -> tuple[EncryptedTensor, Floats]:
    """Move the signs of `values` into the integers, since scales are positive."""
    sizes = compact(np.where(values == 0, np.nan, np.abs(values)))
    return multiply_integers(x, np.asarray(np.sign(values), np.int64)), sizes


@implements("mul", "multiply")
def _multiply(input: object, other: object) -> EncryptedTensor:
    x, factor = (input, other) if isinstance(input, EncryptedTensor) else (other, input)
    if not isinstance(x, EncryptedTensor) or isinstance(factor, EncryptedTensor):
        raise unsupported("mul of two encrypted tensors")
    plain = to_plain(factor, "the factor")
    if plain.is_integer:
        return multiply_integers(x, plain.values)
    x, sizes = _signed(x, plain.values)
    with np.errstate(over="ignore", under="ignore"):
        return rescale(x, x._scale * sizes, plain.dtype)


@implements("div", "divide", "true_divide")
def _divide(input: object, other: object, *, rounding_mode: str | None = None) -> EncryptedTensor:
    if not isinstance(input, EncryptedTensor) or isinstance(other, EncryptedTensor):
        raise unsupported("div by an encrypted tensor")
    if rounding_mode is not None:
        raise unsupported(f"div with rounding_mode={rounding_mode!r}")
    plain = to_plain(other, "the divisor")
    if not plain.values.all():
        raise ZeroDivisionError("an EncryptedTensor cannot be divided by zero")
    x, sizes = _signed(input, plain.values.astype(np.float64))
    with np.errstate(over="ignore", under="ignore"):
        return rescale(x, x._scale / sizes, widest(plain.dtype, "float32"))


_SHIFT_BITS = 12  # the precision of the addend, where the input holds exact integers


@implements("batch_norm")
def _batch_norm(
    input: EncryptedTensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> EncryptedTensor:
    x = require_encrypted(input, "batch_norm")
    if training or running_mean is None:
        raise unsupported("batch_norm with the batch's own statistics (call .eval() on the model)")
    if x.ndim < 2 or x.shape[1] != len(running_mean):
        raise ValueError(
            f"the input has shape {tuple(x.shape)}, but this batch norm takes "
            f"(batch, {len(running_mean)}, ...)"
        )

    def by_channel(values: Any, default: float) -> Floats:
        given = to_plain(default if values is None else values, "a batch norm's parameter").values
        return given.astype(np.float64).reshape(-1, *[1] * (x.ndim - 2))

    factor = by_channel(weight, 1) / np.sqrt(by_channel(running_var, 1) + eps)
    shift = by_channel(bias, 0) - by_channel(running_mean, 0) * factor
    # Training leaves some channels all but dead. In steps so fine, their addend would overflow.
    step = np.abs(factor) * x._scale.max()
    room = float(min(x._scheme.max_bound // 4, 2**1000))
    dead = np.abs(shift) > step * max(room, float(min(x.bound, 2**900)) * 2**10)
    scaled = x * np.where(dead, 0.0, factor)
    y = add_plain(refined_for(scaled, shift, bits=_SHIFT_BITS), shift, "float32")
    y._dtype = "float64" if x._dtype == "float64" else "float32"
    return y._marked(exact=False, normalised=True)
