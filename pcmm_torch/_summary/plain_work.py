"""Counts the multiply-accumulates that a model does in the clear."""

import contextlib
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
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


def _grouped(result: Tensor, a: Tensor, b: Tensor, *options: Any) -> int:
    """Each row of `a` meets one of the matrices in `b`, as a token meets one expert."""
    return result.numel() * a.shape[-1] if b.dim() == 3 else _product(a, b)


def _spread_weight(result: Tensor, *operands: Any) -> int:
    """A matrix product that is spelled as a multiplication by broadcasting, and then a sum."""
    sizes = [getattr(operand, "shape", torch.Size()).numel() for operand in operands]
    weights = (x for x in operands if isinstance(x, nn.Parameter) and x.squeeze().dim() > 1)
    return result.numel() if result.numel() > max(sizes) and any(True for _ in weights) else 0


# By the name of an ATen operator; each takes the operator's result, then its arguments.
_FORMULAS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), lambda _, a, b, *more: _product(a, b)),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv"), lambda _, c, a, b: _product(a, b)),
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
    **dict.fromkeys(("_int_mm", "_scaled_mm", "vdot"), lambda _, a, b, *more: _product(a, b)),
    "_grouped_mm": _grouped,
    "mul": _spread_weight,
    "mkldnn_rnn_layer": _recurrence,
    "_trilinear": lambda result, x, weight, *more: len(x) * weight.numel(),
}


_CORE = ("aten", "prim", "prims", "profiler")
# torch's other operators that may hide a product. Outside its core, any operator may.
_MAY_MULTIPLY = re.compile(
    r"mm$|mm_|mv$|mv_|matmul|(?<!bi)(?<!tri)linear(?![0-9]d)|conv(?!ert)|attention|transformer|rnn"
    r"|lstm|gru|dot|dist(?!rib)|einsum|addr|embedding_bag|solve"
)


class _NoFusedPaths(TorchFunctionMode):
    """Under any such mode torch's Transformer layers leave their fused path, which is opaque."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


class PlainWork(TorchDispatchMode):
    """Adds up matrix products, convolutions, attention and recurrences, in this thread.

    `unknown` names the operators that may have done such work, and for which it has no formula.
    """

    def __init__(self) -> None:
        super().__init__()
        self.macs = 0
        self.unknown: set[str] = set()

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
        elif func.namespace not in _CORE or _MAY_MULTIPLY.search(name):
            self.unknown.add(name if func.namespace == "aten" else f"{func.namespace}.{name}")
        return result


def _is_fused_attention(name: str) -> bool:
    return name.startswith("_scaled_dot_product_") and not name.endswith("_math")
