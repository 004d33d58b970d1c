"""Layers that take and give encrypted tensors."""

from .._io.extras import require as _require

_require(None, "torch", purpose="pcmm_torch.nn")

from ._layers import EncryptedConv, EncryptedLinear

__all__ = ["EncryptedConv", "EncryptedLinear"]
