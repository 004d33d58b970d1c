"""Which implementation of the curve arithmetic runs."""

import contextlib
import functools
from collections.abc import Iterator
from contextvars import ContextVar

from .. import _native
from .._errors import UnsupportedError

chosen: ContextVar[str | None] = ContextVar("pcmm_backend", default=None)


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
    token = chosen.set(_checked(name, "use_backend"))
    try:
        yield
    finally:
        chosen.reset(token)


@functools.lru_cache(maxsize=8)
def default(setting: str | None) -> str:
    """The backend outside `use_backend`, given the value of PCMM_BACKEND."""
    return _checked(setting, "PCMM_BACKEND") if setting else _available()[0]
