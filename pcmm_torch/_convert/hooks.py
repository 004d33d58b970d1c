"""What runs around a converted module's call, out of torch.compile's reach."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch import nn
from torch._compile import _disable_dynamo

from .._client.passes import Paths, begin_pass, end_pass
from .._display.terminal import inert
from .._errors import UnsupportedError
from .._pickles import pickled

SEALED = "_pcmm_sealed"
"""The attribute in which a module keeps the layer name of each weight that was sealed."""

_P = ParamSpec("_P")
_R = TypeVar("_R")


def eager(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """`torch.compiler.disable`, without the seconds that it takes to import the compiler."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        chosen = disabled if "torch._dynamo" in sys.modules else function
        return chosen(*args, **kwargs)

    disabled: Callable[_P, _R] = _disable_dynamo(function)
    return call


@pickled
def check_still_sealed(module: nn.Module, inputs: object) -> None:
    """Stop a layer whose weight was swapped for a plain one, as `tie_weights` would do."""
    for part in (module, *module.children()):  # attention never calls its `out_proj`
        for attribute, name in getattr(part, SEALED, {}).items():
            if not hasattr(getattr(part, attribute), "sources"):
                raise UnsupportedError(
                    f"the weight of the encrypted layer '{inert(name)}' was replaced, so the layer "
                    "would run in the clear. Change the float model and convert it again, or name "
                    "the layer in exclude=."
                )


@pickled
class BeginPass:
    def __init__(self, layers: int) -> None:
        self._layers, self._paths = layers, Paths()

    @eager
    def __call__(self, module: nn.Module, *inputs: object) -> None:
        begin_pass(self._layers, self._paths, inputs)


@pickled
@eager
def after_pass(module: nn.Module, inputs: object, result: object) -> None:
    end_pass(completed=result is not None)


def show_progress(model: nn.Module, layers: int) -> None:
    """Give each call of `model`, which has that many encrypted layers, a `Pass`."""
    model.register_forward_pre_hook(BeginPass(layers), with_kwargs=True)
    model.register_forward_hook(after_pass, always_call=True)
