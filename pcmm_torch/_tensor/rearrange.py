"""Operations that only move values. torch runs each on the positions, so its rules hold exactly."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._io.extras import is_tensor, torch_for
from .._io.limits import check_shape
from .._io.plain import to_plain, torch_memory, widest
from .._plan.scheme import Indices
from .arithmetic import add_exactly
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


def _positions(x: EncryptedTensor, name: str) -> Any:
    return torch_for(f"{name} on an EncryptedTensor").from_numpy(x._positions)


def _holds_encrypted(argument: object) -> bool:
    if isinstance(argument, tuple | list):
        return any(map(_holds_encrypted, argument))
    return isinstance(argument, EncryptedTensor)


def _move(name: str, /, input: object, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(input, EncryptedTensor) or _holds_encrypted([args, *kwargs.values()]):
        raise unsupported(f"{name} by an encrypted index")
    if name == "split" and "split_size_or_sections" in kwargs:
        kwargs["split_size"] = kwargs.pop("split_size_or_sections")
    moved = torch_rule(name, getattr(_positions(input, name), name), *args, **kwargs)
    if is_tensor(moved):
        return input._picked(moved.numpy())
    return tuple(input._picked(part.numpy()) for part in moved)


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


def joined(
    parts: Sequence[EncryptedTensor], join: Callable[[list[Indices]], Indices]
) -> EncryptedTensor:
    """The parts together, as `join` puts arrays of their shapes together."""
    check_shape((sum(part.numel() for part in parts),), "the joined tensor, flat,")
    positions, count = [], 0
    for part in parts:
        parts[0]._require_same_key(part)
        positions.append(np.asarray(part._positions + count))
        count += part.numel()
    order, scale = join(positions), parts[0]._scale
    if scale.ndim or not all(np.array_equal(part._scale, scale) for part in parts):
        scale = np.concatenate([part._flat_scale for part in parts])
    whole = parts[0]._with(
        np.concatenate([part._cipher for part in parts]),
        shape=(count,),
        scale=scale,
        bound=max(part.bound for part in parts),
        dtype=widest(*(part._dtype for part in parts)),
    )
    return whole._marked(exact=all(part._exact for part in parts))._picked(order)


def _join(
    name: str, /, tensors: Sequence[object], dim: int = 0, *, axis: int | None = None
) -> EncryptedTensor:
    torch, dim = torch_for(name), dim if axis is None else axis
    return joined(
        [require_encrypted(part, f"{name}, like all its parts,") for part in tensors],
        lambda each: torch_rule(
            name, getattr(torch, name), [*map(torch.from_numpy, each)], dim
        ).numpy(),
    )


implements("cat", "concat", "concatenate")(functools.partial(_join, "cat"))
implements("stack")(functools.partial(_join, "stack"))


@implements("pad")
def _pad(
    input: EncryptedTensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> EncryptedTensor:
    growth = dict(enumerate(map(sum, zip(pad[::2], pad[1::2], strict=False))))
    sizes = [size + growth.get(axis, 0) for axis, size in enumerate(input.shape[::-1])]
    check_shape(sizes[::-1], "the padded tensor")
    fill = -1 if mode == "constant" else value
    rule, places = torch_for("pad").nn.functional.pad, _positions(input, "pad").double()
    positions = torch_rule("pad", rule, places, pad, mode, fill).long().numpy()
    padded = input._picked(positions)
    if not value:
        return padded
    # torch's padding layers pass even a whole number as a float, and integers should stay integers.
    whole = float(value).is_integer()
    plain = to_plain(int(value) if whole else value, "the padding value")
    border = np.where(positions < 0, plain.values, 0)
    return add_exactly(padded, border, plain.dtype)
