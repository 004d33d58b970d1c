"""Operations that only move values. torch runs each on the positions, so its rules hold exactly."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from .._io.limits import check_shape
from .._io.plain import Floats, to_plain, torch_memory
from .arithmetic import add_plain
from .scales import compact
from .tensor import EncryptedTensor, implements, require_encrypted, unsupported

_MOVES = (
    "__getitem__",
    "chunk",
    "clone",
    "contiguous",
    "detach",
    "expand",
    "flatten",
    "flip",
    "movedim",
    "permute",
    "reshape",
    "split",
    "squeeze",
    "t",
    "transpose",
    "unbind",
    "unflatten",
    "unsqueeze",
)


def torch_rule(name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call torch on a stand-in, turning its complaint about a shape into a `ValueError`."""
    try:
        with torch_memory():
            return function(*args, **kwargs)
    except RuntimeError as error:
        raise ValueError(f"{name}: {error}") from None


def _flat_scale(x: EncryptedTensor) -> Floats:
    return np.broadcast_to(x._scale, x.shape).ravel()


def _picked(x: EncryptedTensor, positions: torch.Tensor) -> EncryptedTensor:
    """The values at `positions`, and zero wherever that is -1."""
    check_shape(positions.shape, "the result")
    index = positions.numpy()
    in_place = positions.data_ptr() == x._positions.data_ptr() and positions.is_contiguous()
    cipher = x._cipher[: index.size] if in_place else x._scheme.gather(x._cipher, index)
    scale = compact(np.append(_flat_scale(x), np.nan)[index]) if x._scale.ndim else x._scale
    return x._with(cipher, shape=index.shape, scale=scale)


def _holds_encrypted(argument: object) -> bool:
    if isinstance(argument, tuple | list):
        return any(map(_holds_encrypted, argument))
    return isinstance(argument, EncryptedTensor)


def _move(name: str, /, input: object, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input, EncryptedTensor) or _holds_encrypted([args, *kwargs.values()]):
        raise unsupported(f"{name} by an encrypted index")
    if name == "split" and "split_size_or_sections" in kwargs:
        kwargs["split_size"] = kwargs.pop("split_size_or_sections")
    moved = torch_rule(name, getattr(input._positions, name), *args, **kwargs)
    if isinstance(moved, torch.Tensor):
        return _picked(input, moved)
    return tuple(_picked(input, part) for part in moved)


for _name in _MOVES:
    implements(_name)(functools.partial(_move, _name))
implements("view")(functools.partial(_move, "reshape"))


@implements("dropout")
def _dropout(
    input: EncryptedTensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> EncryptedTensor:
    if training and p:
        raise unsupported("dropout in training mode (call .eval() on the model)")
    return input


def _join(
    join: Callable[..., torch.Tensor],
    tensors: Sequence[object],
    dim: int = 0,
    *,
    axis: int | None = None,
) -> EncryptedTensor:
    parts = [require_encrypted(part, f"{join.__name__}, like all its parts,") for part in tensors]
    check_shape((sum(part.numel() for part in parts),), f"the result of {join.__name__}, flat,")
    positions, count = [], 0
    for part in parts:
        parts[0]._require_same_key(part)
        positions.append(part._positions + count)
        count += part.numel()
    order = torch_rule(join.__name__, join, positions, dim if axis is None else axis)
    scale = parts[0]._scale
    if scale.ndim or not all(np.array_equal(part._scale, scale) for part in parts):
        scale = np.concatenate([_flat_scale(part) for part in parts])
    whole = parts[0]._with(
        np.concatenate([part._cipher for part in parts]),
        shape=(count,),
        scale=scale,
        bound=max(part.bound for part in parts),
        dtype=functools.reduce(torch.promote_types, (part.dtype for part in parts)),
    )
    return _picked(whole, order)


implements("cat", "concat", "concatenate")(functools.partial(_join, torch.cat))
implements("stack")(functools.partial(_join, torch.stack))


@implements("pad")
def _pad(
    input: EncryptedTensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> EncryptedTensor:
    growth = dict(enumerate(map(sum, zip(pad[::2], pad[1::2], strict=False))))
    sizes = [size + growth.get(axis, 0) for axis, size in enumerate(input.shape[::-1])]
    check_shape(sizes[::-1], "the padded tensor")
    fill = -1 if mode == "constant" else value
    positions = torch_rule("pad", F.pad, input._positions.double(), pad, mode, fill).long()
    padded = _picked(input, positions)
    if not value:
        return padded
    # torch's padding layers pass even a whole number as a float, and integers should stay integers.
    whole = float(value).is_integer()
    plain = to_plain(int(value) if whole else value, "the padding value")
    border = np.where(positions.numpy() < 0, plain.values, 0)
    return add_plain(padded, border, plain.dtype)
