"""`summary`: a simulated forward pass that learns what the encrypted one would cost."""

import copy
import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .._client.product import rehearsal
from .._model.accuracy import Trial
from .._model.analysis import report
from .._model.report import Report
from .client_half import rounded_module
from .surgery import client_layers, uncompiled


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
    """Tells `trial` of matrix products, convolutions, attention and recurrences, in this thread."""

    def __init__(self, trial: Trial) -> None:
        super().__init__()
        self._trial = trial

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
            self._trial.count_plain(formula(result, *args))
        elif func.namespace not in _CORE or _MAY_MULTIPLY.search(name):
            kind = name if func.namespace == "aten" else f"{func.namespace}.{name}"
            self._trial.count_unknown(kind)
        return result


def _is_fused_attention(name: str) -> bool:
    return name.startswith("_scaled_dot_product_") and not name.endswith("_math")


def summary(private: Callable[..., Any], /, *inputs: Any, **kwargs: Any) -> Report:
    """What `private(*inputs, **kwargs)` would cost, learnt without encrypting the input.

    The report prints as a table: each layer's shapes, bits (weights/activations), method,
    additions, bytes each way and rounding error, then the rounds, an estimate of the seconds on
    this machine, the share of the work that is encrypted, the error of the model's own outputs,
    and what stays plain. With no input it lists the layers alone.

    In place of the model, give one of its methods to cost that, as in
    `summary(private.generate, tokens, max_new_tokens=8)`.
    """
    module = private.__self__ if inspect.ismethod(private) else private
    if not isinstance(module, nn.Module):
        raise TypeError(f"summary takes a converted model, not a {type(module).__name__}.")
    if module is private:
        module = private = uncompiled(module)
    if not client_layers(module):
        raise ValueError(
            f"this {type(module).__name__} has no encrypted layer. Pass the model that convert "
            "or load returned."
        )
    model = rounded_module(module)
    if not inputs and not kwargs:
        return report(model)

    def run() -> object:
        observer = rehearsal.get()
        if not isinstance(observer, Trial):
            return call_on_copies(private, inputs, kwargs)
        with _NoFusedPaths(), PlainWork(observer):
            return call_on_copies(private, inputs, kwargs)

    return report(model, Trial.of(model.layers, run), costed=True)


def call_on_copies(model: Any, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
    """Also under one seed, as a model may change its inputs or draw random numbers."""
    with torch.no_grad(), torch.random.fork_rng([]):
        return model(*_copied(inputs), **_copied(kwargs))


def _copied(inputs: Any) -> Any:
    """Tensors that have a history are copied without it. What cannot be copied is shared."""
    leaves = (x for x in tree_leaves(inputs) if isinstance(x, torch.Tensor))
    try:
        return copy.deepcopy(inputs, {id(x): x.detach().clone() for x in leaves})
    except (TypeError, RuntimeError, copy.Error):
        return inputs
