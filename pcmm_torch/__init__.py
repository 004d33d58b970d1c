"""Exact encrypted linear layers for PyTorch: plaintext weights times EC-ElGamal ciphertexts.

Names are imported on first use, so that the command line starts without loading torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from . import _released
from ._errors import (
    DecryptionError,
    FormatError,
    KeyMismatchError,
    PcmmError,
    RangeError,
    ServerError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from ._bundle.evaluator import Evaluator
    from ._convert.conversion import convert
    from ._deploy import export, load
    from ._elgamal.backend import backends, use_backend
    from ._elgamal.keys import PublicKey, SecretKey
    from ._io.limits import get_limits, set_limits
    from ._summary.summary import summary
    from ._tensor.plan import Plan
    from ._tensor.tensor import EncryptedTensor
    from .nn import EncryptedConv, EncryptedLinear

__version__ = "0.1.0"

_HOMES = {
    "EncryptedConv": ".nn",
    "EncryptedLinear": ".nn",
    "EncryptedTensor": "._tensor",
    "Evaluator": "._bundle.evaluator",
    "Plan": "._tensor.plan",
    "PublicKey": "._elgamal.keys",
    "SecretKey": "._elgamal.keys",
    "backends": "._elgamal.backend",
    "convert": "._convert.conversion",
    "export": "._deploy",
    "get_limits": "._io.limits",
    "load": "._deploy",
    "set_limits": "._io.limits",
    "summary": "._summary.summary",
    "use_backend": "._elgamal.backend",
}

__all__ = [
    "DecryptionError",
    "EncryptedConv",
    "EncryptedLinear",
    "EncryptedTensor",
    "Evaluator",
    "FormatError",
    "KeyMismatchError",
    "PcmmError",
    "Plan",
    "PublicKey",
    "RangeError",
    "SecretKey",
    "ServerError",
    "UnsupportedError",
    "backends",
    "convert",
    "export",
    "get_limits",
    "load",
    "set_limits",
    "summary",
    "use_backend",
]


_released.install()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
