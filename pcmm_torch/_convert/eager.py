"""Keeps torch.compile out of code whose every rounding matters, or that it cannot trace."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from torch._compile import _disable_dynamo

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
