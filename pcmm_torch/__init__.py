"""Exact encrypted linear layers for PyTorch: plaintext weights times EC-ElGamal ciphertexts.

Names are imported on first use, so that the command line starts without loading torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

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
    from ._backend import backends, use_backend
    from ._convert import convert, summary
    from ._deploy import export, load
    from ._keys import PublicKey, SecretKey
    from ._limits import get_limits, set_limits
    from ._plan import Plan
    from ._tensor import EncryptedTensor
    from .bundle import Evaluator
    from .nn import EncryptedConv, EncryptedLinear

__version__ = "0.1.0"

_HOMES = {
    "EncryptedConv": ".nn",
    "EncryptedLinear": ".nn",
    "EncryptedTensor": "._tensor",
    "Evaluator": ".bundle",
    "Plan": "._plan",
    "PublicKey": "._keys",
    "SecretKey": "._keys",
    "backends": "._backend",
    "convert": "._convert",
    "export": "._deploy",
    "get_limits": "._limits",
    "load": "._deploy",
    "set_limits": "._limits",
    "summary": "._convert",
    "use_backend": "._backend",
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


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
