"""Counts the multiply-accumulates that a model does in the clear."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


def _product(a: Tensor, b: Tensor) -> int:
    return a.numel() * (b.shape[-1] if b.dim() > 1 else 1)


def _convolution(result: Tensor, x: Tensor, weight: Tensor, *options: Any) -> int:
    transposed = options[4]
    return (x if transposed else result).numel() * math.prod(weight.shape[1:])


def _attention(_: Any, query: Tensor, key: Tensor, value: Tensor, *options: Any) -> int:
    return math.prod(query.shape[:-1]) * key.shape[-2] * (query.shape[-1] + value.shape[-1])


def _recurrence(_: Any, x: Tensor, from_input: Tensor, from_state: Tensor, *options: Any) -> int:
    return math.prod(x.shape[:-1]) * (from_input.numel() + from_state.numel())


# By the name of an ATen operator; each takes the operator's result, then its arguments.
_FORMULAS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), lambda _, a, b, *more: _product(a, b)),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv"), lambda _, c, a, b: _product(a, b)),
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
    "mkldnn_rnn_layer": _recurrence,
    "_trilinear": lambda result, x, weight, *more: len(x) * weight.numel(),
}


class _NoFusedPaths(TorchFunctionMode):
    """Under any such mode torch's Transformer layers leave their fused path, which is opaque."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


class PlainWork(TorchDispatchMode):
    """Adds up matrix products, convolutions, attention and recurrences, in this thread."""

    def __init__(self) -> None:
        super().__init__()
        self.macs = 0

    @contextlib.contextmanager
    def counting(self) -> Iterator[None]:
        with _NoFusedPaths(), self:
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        formula = _attention if _is_fused_attention(name) else _FORMULAS.get(name)
        # Under inference_mode, operators such as `linear` arrive whole.
        if formula is None and torch.is_inference_mode_enabled():
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        result = func(*args, **kwargs)
        if formula is not None:
            self.macs += formula(result, *args)
        return result


def _is_fused_attention(name: str) -> bool:
    return name.startswith("_scaled_dot_product_") and not name.endswith("_math")
