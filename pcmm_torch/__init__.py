"""Exact encrypted linear layers for PyTorch: plaintext weights times EC-ElGamal ciphertexts.

Names are imported on first use, so that the command line starts without loading torch.
"""

import importlib
from typing import Any

from ._errors import (
    DecryptionError,
    FormatError,
    KeyMismatchError,
    PcmmError,
    RangeError,
    ServerError,
    UnsupportedError,
)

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
    "load": "._deploy",
    "summary": "._convert",
    "use_backend": "._backend",
}

__all__ = [
    "DecryptionError",
    "FormatError",
    "KeyMismatchError",
    "PcmmError",
    "RangeError",
    "ServerError",
    "UnsupportedError",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
