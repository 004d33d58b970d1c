"""Which implementation of the curve arithmetic runs, and on how many threads."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import torch

from .. import _native
from .._errors import UnsupportedError

Progress = Callable[[int, int], object]
"""Called now and then with the work done so far and the total."""

_chosen: ContextVar[str | None] = ContextVar("pcmm_backend", default=None)


@functools.cache
def _available() -> tuple[str, ...]:
    return tuple(_native.backends())


def _checked(name: str, origin: str) -> str:
    if name not in _available():
        remedy = " It is built only when cargo is installed." if name == "miracl" else ""
        raise UnsupportedError(
            f"{origin} asks for the backend {name!r}, which does not run here.{remedy} "
            f"Choose one of: {', '.join(_available())}."
        )
    return name


def backends() -> list[str]:
    """The names of the backends that run on this machine, the default first."""
    return list(_available())


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Use the backend `name` inside a `with` block, in this thread. Overrides `PCMM_BACKEND`."""
    token = _chosen.set(_checked(name, "use_backend"))
    try:
        yield
    finally:
        _chosen.reset(token)


def current_backend() -> str:
    """The backend that a call made now would use."""
    if chosen := _chosen.get():
        return chosen
    if named := os.environ.get("PCMM_BACKEND"):
        return _checked(named, "PCMM_BACKEND")
    return _available()[0]


def job(progress: Progress | None = None) -> _native.Job:
    """The current backend and torch's thread count, for one native call."""
    return _native.Job(current_backend(), torch.get_num_threads(), progress)
