"""Layers that take and give encrypted tensors."""

from ._conv import EncryptedConv
from ._linear import EncryptedLinear

__all__ = ["EncryptedConv", "EncryptedLinear"]
