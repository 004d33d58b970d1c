"""Exact encrypted linear layers for PyTorch: plaintext weights times EC-ElGamal ciphertexts.

Names are imported on first use, so that only what needs torch loads it.
"""

import importlib
from typing import TYPE_CHECKING, Any

from . import _released
from ._errors import (
    AccuracyError,
    AccuracyWarning,
    DecryptionError,
    FormatError,
    KeyMismatchError,
    ModelChangedError,
    PcmmError,
    PrivacyWarning,
    RangeError,
    ServerError,
    UnsupportedError,
)
from ._io.extras import require as _require

if TYPE_CHECKING:
    from ._bundle.evaluator import Evaluator
    from ._elgamal.compact import CompactTensor
    from ._elgamal.keys import PublicKey, SecretKey
    from ._elgamal.points import backends, use_backend
    from ._export import choose_bits, export
    from ._io.limits import get_limits, set_limits
    from ._load import load
    from ._onnx.run.client import Client
    from ._tensor.products import Plan
    from ._tensor.tensor import EncryptedTensor
    from ._torch.conversion import convert, prepare_qat
    from ._torch.summary import summary
    from .nn import EncryptedConv, EncryptedLinear

__version__ = "0.3.0"

_HOMES = {
    "Client": "._onnx.run.client",
    "CompactTensor": "._elgamal.compact",
    "EncryptedTensor": "._tensor.tensor",
    "Evaluator": "._bundle.evaluator",
    "Plan": "._tensor.products",
    "PublicKey": "._elgamal.keys",
    "SecretKey": "._elgamal.keys",
    "backends": "._elgamal.points",
    "choose_bits": "._export",
    "export": "._export",
    "get_limits": "._io.limits",
    "set_limits": "._io.limits",
    "use_backend": "._elgamal.points",
}
_TORCH_HOMES = {
    "EncryptedConv": ".nn",
    "EncryptedLinear": ".nn",
    "convert": "._torch.conversion",
    "load": "._load",
    "prepare_qat": "._torch.conversion",
    "summary": "._torch.summary",
}

__all__ = [
    "AccuracyError",
    "AccuracyWarning",
    "Client",
    "CompactTensor",
    "DecryptionError",
    "EncryptedConv",
    "EncryptedLinear",
    "EncryptedTensor",
    "Evaluator",
    "FormatError",
    "KeyMismatchError",
    "ModelChangedError",
    "PcmmError",
    "Plan",
    "PrivacyWarning",
    "PublicKey",
    "RangeError",
    "SecretKey",
    "ServerError",
    "UnsupportedError",
    "backends",
    "choose_bits",
    "convert",
    "export",
    "get_limits",
    "load",
    "prepare_qat",
    "set_limits",
    "summary",
    "use_backend",
]


_released.install()


def __getattr__(name: str) -> Any:
    if name in _TORCH_HOMES:
        _require(None, "torch", purpose=f"{__name__}.{name}")
    if not (home := _HOMES.get(name) or _TORCH_HOMES.get(name)):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(home, __name__), name)


def __dir__() -> list[str]:
    return __all__
