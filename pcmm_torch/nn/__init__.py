"""Layers that take and give encrypted tensors."""

from .._io.extras import require as _require

_require(None, "torch", purpose="pcmm_torch.nn")

from ._conv import EncryptedConv
from ._linear import EncryptedLinear

__all__ = ["EncryptedConv", "EncryptedLinear"]
