"""What models do to a weight on the way to a product: cast, scale, rearrange and join it.

torch itself runs each rearrangement, on the values' positions, so its rules hold exactly.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .sealed import (
    GIVEN_THE_FUNCTION,
    SealedWeight,
    handles,
    has_sealed,
    name_of,
    sealed_in,
    terms_of,
)
from .sites import SealedTensor

given_the_function = functools.partial(handles, table=GIVEN_THE_FUNCTION)

MOVES = (
    *("T", "mT", "t", "transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis"),
    *("view", "_unsafe_view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel"),
    *("squeeze", "unsqueeze", "expand", "expand_as", "broadcast_to"),
    *("__getitem__", "index", "index_select", "select", "slice", "narrow", "unbind"),
    *("chunk", "split", "split_with_sizes", "tensor_split", "hsplit", "vsplit"),
    *("flip", "roll", "rot90", "repeat", "repeat_interleave", "tile"),
)
JOINS = ("cat", "concat", "concatenate", "stack", "hstack", "vstack")
_TIMES = ("mul", "multiply", "__mul__", "__rmul__")
_OVER = ("div", "divide", "true_divide", "__truediv__")
SCALINGS = (*_TIMES, *_OVER)
CASTS = ("bfloat16", "cpu", "cuda", "double", "float", "half", "to", "_to_copy", "type", "type_as")


@handles("detach", "data")
def _detach(weight: SealedWeight) -> SealedWeight:
    return weight._altered(requires_grad=False)


@handles("clone", "contiguous", "alias")
def _clone(weight: SealedWeight, **_: object) -> SealedWeight:
    return weight._altered()


@handles("requires_grad=")
def _set_requires_grad(weight: SealedWeight, value: bool) -> None:
    weight.requires_grad_(value)


@handles("grad=")
def _set_grad(weight: object, value: object) -> Any:
    return None if value is None else NotImplemented


@handles("_has_compatible_shallow_copy_type")
def _never_updated_in_place(*_: object) -> bool:
    """`Module.to` then makes a new parameter, and does not assign to `.data`."""
    return False


@handles("data_ptr")
def _no_address(weight: SealedWeight) -> int:
    """As for a tensor on the meta device. Models ask in order to learn the alignment."""
    return 0


@handles("_assert_tensor_metadata")
def _no_check(*_: object, **__: object) -> None:
    """An exported program has this before each cast."""


@handles("copy_")
def _copy(target: object, source: object, non_blocking: bool = False) -> Any:
    return target if target is source else NotImplemented


def _like(value: Any, *, whole: bool) -> Any:
    if not isinstance(value, SealedWeight):
        return value
    scalar = torch.empty((), dtype=value.dtype, device=value.device)
    return scalar.expand(value.shape) if whole else scalar


@given_the_function(*CASTS)
def _cast(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Either the weight is cast, or it is the pattern for another tensor's cast."""
    if isinstance(tensor, SealedWeight):
        kwargs.pop("memory_format", None)
    patterns = [_like(value, whole=False) for value in (tensor, *args)]
    result = func(*patterns, **{name: _like(value, whole=False) for name, value in kwargs.items()})
    if not isinstance(tensor, SealedWeight) or isinstance(result, str):
        return result
    if not result.is_floating_point():
        return NotImplemented
    return tensor._altered(dtype=result.dtype, device=result.device)


@given_the_function(
    *("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"),
    *("empty_like", "full_like", "ones_like", "zeros_like"),
)
def _create(func: Any, pattern: Tensor, *args: Any, **kwargs: Any) -> Any:
    if has_sealed(args, kwargs):
        return NotImplemented
    return func(_like(pattern, whole=True), *args, **kwargs)


@given_the_function(*MOVES)
def _move(func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    name = name_of(func)
    if name.endswith("_as"):
        args = tuple(_like(pattern, whole=True) for pattern in args)
    if any(isinstance(a, SealedWeight | torch.dtype) for a in (*args, *kwargs.values())):
        return NotImplemented
    if not isinstance(input, SealedWeight):
        return func(input, *args, **kwargs) if name.endswith("_as") else NotImplemented
    # Positions repeat in memory, so they have no view in shapes where the values would have one.
    if name in ("view", "_unsafe_view"):
        func = Tensor.reshape
    elif name == "view_as":
        func = Tensor.reshape_as
    terms = input.terms
    parts = terms if input.factor is None else (*terms, input.factor)
    moved = [func(part, *args, **kwargs) for part in parts]

    def picked(*parts: Tensor) -> SealedWeight:
        factor = None if input.factor is None else parts[-1]
        return input._altered(places=parts[: len(terms)], factor=factor)

    return picked(*moved) if isinstance(moved[0], Tensor) else tuple(map(picked, *moved))


@given_the_function(*JOINS)
def _join(func: Any, tensors: Sequence[Tensor], *args: Any, **kwargs: Any) -> Any:
    sources: list[SealedTensor | Tensor] = []
    positions = []
    for part in tensors:
        if isinstance(part, SealedWeight) and part.factor is not None:
            return NotImplemented
        own = part.sources if isinstance(part, SealedWeight) else (part,)
        terms = part.terms if isinstance(part, SealedWeight) else terms_of(tuple(part.shape))
        is_last_again = list(map(id, own)) == list(map(id, sources[-len(own) :]))
        if not is_last_again:  # pieces of one weight share a round
            sources += own
        start = sum(source.numel() for source in sources[: -len(own)])
        positions.append(sum(terms, torch.tensor(start, device="cpu")))
    places = (func(positions, *args, **kwargs),)
    return next(sealed_in(tensors))._altered(sources=tuple(sources), places=places)


@handles(*_TIMES)
def _scaled(input: Any, other: Any) -> Any:
    """Nothing is computed yet. A sum or a product may follow, which then takes in the factor."""
    weight, factor = (input, other) if isinstance(input, SealedWeight) else (other, input)
    if isinstance(factor, SealedWeight):
        return NotImplemented
    dtype = torch.result_type(torch.empty(1, dtype=weight.dtype), factor)
    if not dtype.is_floating_point:
        return NotImplemented
    factor = torch.as_tensor(factor, dtype=dtype)
    if weight.factor is not None:
        factor = unrepeated(weight.factor) * factor
    *places, factor = torch.broadcast_tensors(*weight.terms, factor)
    return weight._altered(places=tuple(places), factor=factor, dtype=dtype)


@handles(*_OVER)
def _divided(input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if isinstance(other, SealedWeight) or rounding_mode is not None:
        return NotImplemented
    return _scaled(input, 1 / other)


@handles("neg", "negative", "__neg__")
def _negated(input: SealedWeight) -> Any:
    return _scaled(input, -1)


def unrepeated(tensor: Tensor) -> Tensor:
    """The inverse of `expand`: an axis along which the memory repeats gets the size 1."""
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]
