"""What models do to a weight on the way to a product: cast, detach, transpose and split it."""

import functools
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from .sealed import HANDLERS, SealedWeight, handles


def _both(*names: str) -> list[Any]:
    """The methods with these names, and the functions."""
    return [getattr(home, name) for name in names for home in (Tensor, torch) if name in dir(home)]


def _property(name: str) -> Any:
    return getattr(Tensor, name)


@handles(*_both("detach"), _property("data").__get__)
def _detach(weight: SealedWeight) -> SealedWeight:
    return weight._altered(requires_grad=False)


@handles(*_both("clone", "contiguous"))
def _clone(weight: SealedWeight, **_: object) -> SealedWeight:
    return weight._altered()


@handles(_property("requires_grad").__set__)
def _set_requires_grad(weight: SealedWeight, value: bool) -> None:
    weight.requires_grad_(value)


@handles(_property("grad").__set__)
def _set_grad(weight: object, value: object) -> Any:
    return None if value is None else NotImplemented


@handles(torch._has_compatible_shallow_copy_type)
def _never_updated_in_place(*_: object) -> bool:
    """`Module.to` then makes a new parameter, and does not assign to `.data`."""
    return False


@handles(Tensor.copy_)
def _copy(target: object, source: object, non_blocking: bool = False) -> Any:
    return target if target is source else NotImplemented


def _like(value: Any, *, whole: bool) -> Any:
    if not isinstance(value, SealedWeight):
        return value
    return torch.empty((), dtype=value.dtype, device=value.device).expand(
        value.shape if whole else ()
    )


def _cast(func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Either the weight is cast, or it is the pattern for another tensor's cast."""
    if isinstance(tensor, SealedWeight):
        kwargs.pop("memory_format", None)
    result = func(*(_like(value, whole=False) for value in (tensor, *args)), **kwargs)
    if not isinstance(tensor, SealedWeight) or isinstance(result, str):
        return result
    if not result.is_floating_point():
        return NotImplemented
    return tensor._altered(dtype=result.dtype, device=result.device)


def _create(func: Any, pattern: Tensor, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(value, SealedWeight) for value in (*args, *kwargs.values())):
        return NotImplemented
    return func(_like(pattern, whole=True), *args, **kwargs)


for _name in ("bfloat16", "cpu", "cuda", "double", "float", "half", "to", "type", "type_as"):
    HANDLERS[getattr(Tensor, _name)] = functools.partial(_cast, getattr(Tensor, _name))
for _func in _both(
    *("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"),
    *("empty_like", "full_like", "ones_like", "zeros_like"),
):
    HANDLERS[_func] = functools.partial(_create, _func)


@handles(*_both("t"), _property("T").__get__, _property("mT").__get__)
def _flip(weight: SealedWeight) -> Any:
    return weight._altered(flipped=not weight.flipped) if weight.dim() == 2 else NotImplemented


@handles(*_both("transpose", "swapaxes", "swapdims"))
def _transpose(weight: SealedWeight, dim0: int, dim1: int) -> Any:
    return weight if (dim0 - dim1) % weight.dim() == 0 else _flip(weight)


@handles(*_both("permute"))
def _permute(weight: SealedWeight, *order: Any, dims: Sequence[int] = ()) -> Any:
    first = (dims or (order if isinstance(order[0], int) else order[0]))[0]
    return _transpose(weight, 0, first) if weight.dim() == 2 else NotImplemented


def _rows(weight: SealedWeight, edges: Sequence[int], dim: int) -> Any:
    """The parts between `edges`, which must be where one layer ends and the next begins."""
    joints = [0, *accumulate(layer.geometry.weight_shape[0] for layer in weight.layers)]
    if dim % weight.dim() != int(weight.flipped) or not set(edges) <= set(joints):
        return NotImplemented
    spans = list(pairwise(map(joints.index, edges)))
    if any(start >= stop for start, stop in spans):
        return NotImplemented
    return tuple(weight._altered(layers=weight.layers[start:stop]) for start, stop in spans)


@handles(*_both("split", "split_with_sizes"))
def _split(weight: SealedWeight, split_size: int | Sequence[int], dim: int = 0) -> Any:
    if isinstance(split_size, int):
        return _rows(weight, [*range(0, weight.shape[dim], split_size), weight.shape[dim]], dim)
    return _rows(weight, [0, *accumulate(split_size)], dim)


@handles(*_both("chunk"))
def _chunk(weight: SealedWeight, chunks: int, dim: int = 0) -> Any:
    return _split(weight, -(-weight.shape[dim] // chunks), dim)


@handles(Tensor.__getitem__)
def _slice(weight: object, index: Any) -> Any:
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    if not isinstance(weight, SealedWeight) or not isinstance(first, slice):
        return NotImplemented
    start, stop, step = first.indices(len(weight))
    if step != 1 or not all(isinstance(part, slice) and part == slice(None) for part in rest):
        return NotImplemented
    parts = _rows(weight, [start, stop], 0)
    return parts if parts is NotImplemented else parts[0]
