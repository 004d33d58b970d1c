"""Weights that are marked to be rounded as `convert` will round them, with a gradient.

A marked weight keeps its float values. A product that meets the mark rounds both of its operands,
so the model's classes and code are left as they are.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._model.draft import Rounding
from .._pickles import pickled
from .._plan.geometry import Geometry, LinearGeometry
from .._plan.quantize import at_each_weight, largest_integer
from .cloning import replicate
from .products import attention
from .quantized import PRIORS, Prior
from .sealed import by_position, name_of
from .sites import Form

_CONVOLUTIONS = [f"conv{kind}{dims}d" for kind in ("", "_transpose") for dims in (1, 2, 3)]
_CASTS = ("to", "type_as", "float", "contiguous")
_TRANSPOSES = ("t", "T", "mT")


@pickled
class Mark(NamedTuple):
    """A tensor holds layers of `geometry` one below another, or their transpose if `flipped`."""

    geometry: Geometry
    roundings: tuple[Rounding, ...]
    flipped: bool


class _Marked(Tensor):
    mark: Mark

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not all(issubclass(kind, _Marked) or kind is Tensor for kind in types):
            return NotImplemented
        if func is F.multi_head_attention_forward:
            return attention(_Marked, args, kwargs)
        name = name_of(func)
        args, kwargs = by_position(name, args, kwargs)
        with torch._C.DisableTorchFunctionSubclass():
            if name == "linear" or name in _CONVOLUTIONS:
                return _layer(func, *args, **kwargs)
            if name in ("matmul", "__matmul__", "mm") and len(args) == 2 and not kwargs:
                return _matmul(*args)
            if name == "addmm" and len(args) == 3 and "out" not in kwargs:
                return _addmm(*args, **kwargs)
            result = func(*args, **kwargs)
            if args and isinstance(args[0], _Marked) and result is not args[0]:
                return _view(name, args[0], result)
        return result


def _with_mark(tensor: Tensor, mark: Mark) -> _Marked:
    marked = tensor.as_subclass(_Marked)
    marked.mark = mark
    return marked


def _view(name: str, weight: _Marked, result: Any) -> Any:
    """The `result` of an operation on `weight`, with its mark if it still holds whole layers."""
    mark = weight.mark
    if name in _CASTS:
        return _with_mark(result, mark)
    if name in _TRANSPOSES:
        return _with_mark(result, mark._replace(flipped=not mark.flipped))
    if name == "chunk" and len(mark.roundings) > 1 and not mark.flipped:
        shapes = [part.shape for part in result]
        if shapes == [mark.geometry.weight_shape] * len(mark.roundings):
            marks = (mark._replace(roundings=(rounding,)) for rounding in mark.roundings)
            return tuple(map(_with_mark, result, marks))
    return result


@pickled
class TrainedWeight(_Marked, nn.Parameter):
    """A parameter that is rounded in every product."""

    def __new__(cls, data: Tensor, requires_grad: bool, mark: Mark) -> "TrainedWeight":
        weight: TrainedWeight = Tensor._make_subclass(cls, data, requires_grad)
        weight.mark = mark
        return weight

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return TrainedWeight, (self.data, self.requires_grad, self.mark)

    def __deepcopy__(self, memo: dict[int, Any]) -> "TrainedWeight":
        return TrainedWeight(self.data.clone(), self.requires_grad, self.mark)


def _rounded(values: Tensor, factors: Tensor | None, bits: int, rows: Callable[..., Any]) -> Tensor:
    """`values` times `factors`, rounded with a scale for each of its `rows`, and divided again.

    The gradient passes straight through (Bengio et al., 2013).
    """
    exact, largest = values.detach().double(), largest_integer(bits)
    if factors is not None:
        factors = factors.to(exact.device)
        exact = exact * factors

    def by_row(matrix: Tensor) -> Tensor:
        peaks = matrix.abs().amax(-1, keepdim=True)
        peaks = peaks.where(peaks > 0, 1)
        return (matrix / peaks * largest).round() / largest * peaks

    rounded: Tensor = rows(exact, by_row)
    if factors is not None:
        rounded = rounded / factors.where(factors > 0, 1)
    return rounded.to(values.dtype) + (values - values.detach())


def _input(x: Tensor, geometry: Geometry, rounding: Rounding) -> Tensor:
    factors, groups, dims = None, 1, geometry.sample_dims
    if not x.numel():
        return x
    if rounding.balance is not None:
        factors = torch.from_numpy(rounding.balance).reshape(-1, *(1,) * (dims - 1))
        groups = geometry.groups

    def samples(exact: Tensor, by_row: Callable[[Tensor], Tensor]) -> Tensor:
        return by_row(exact.reshape(*x.shape[:-dims], groups, -1)).reshape(x.shape)

    return _rounded(x, factors, rounding.activation_bits, samples)


def _weight(weight: Tensor, geometry: Any, rounding: Rounding) -> Tensor:
    factors = None
    if rounding.balance is not None:
        factors = torch.from_numpy(at_each_weight(geometry, rounding.balance))
        factors = factors.where(factors == 0, 1 / factors)

    def outputs(exact: Tensor, by_row: Callable[[Tensor], Tensor]) -> Any:
        return geometry.from_output(by_row(geometry.by_output(exact)))

    return _rounded(weight, factors, rounding.weight_bits, outputs)


def _layer(func: Any, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`F.linear`, or a convolution."""
    if not isinstance(weight, _Marked) or len(weight.mark.roundings) > 1:
        return func(input, weight, *args, **kwargs)
    geometry, (rounding,), flipped = weight.mark
    if flipped:  # used as its own transpose, as in a tied autoencoder
        geometry, rounding = LinearGeometry(*weight.shape[::-1]), rounding._replace(balance=None)
    operands = _input(input, geometry, rounding), _weight(weight, geometry, rounding)
    return func(*operands, *args, **kwargs)


def _matmul(input: Tensor, other: Tensor) -> Any:
    if isinstance(other, _Marked) and other.dim() == 2:
        return _layer(F.linear, input, _view("T", other, other.T))
    if isinstance(input, _Marked) and input.dim() == 2:
        is_vector = other.dim() == 1
        product = _layer(F.linear, other if is_vector else other.mT, input)
        return product if is_vector else product.mT
    return input @ other


def _addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
    product = _matmul(mat1, mat2)
    return (beta * input + alpha * product).to(product.dtype)  # which autocast may have lowered


def unmarked(model: nn.Module) -> nn.Module:
    """`model`, or else a copy with ordinary parameters, and a `Prior` in the place of each mark."""
    marked = {
        n: p for n, p in model.named_parameters(remove_duplicate=False) if isinstance(p, _Marked)
    }
    if not marked:
        return model
    plain = {
        id(weight): nn.Parameter(weight.data, weight.requires_grad) for weight in marked.values()
    }
    replica = replicate(model, plain)
    for name, weight in marked.items():
        (path, _, attribute), (geometry, roundings, flipped) = name.rpartition("."), weight.mark
        prior = Prior(trained=(Form.usual(geometry, len(roundings), flipped), roundings))
        vars(replica.get_submodule(path)).setdefault(PRIORS, {})[attribute] = prior
    return replica
