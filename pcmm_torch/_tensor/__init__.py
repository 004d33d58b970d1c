"""`EncryptedTensor`. Importing the modules of operations registers them with it."""

from . import arithmetic, pooling, products, rearrange
from .tensor import EncryptedTensor, require_encrypted
from .wire import read_header, written_bound

__all__ = [
    "EncryptedTensor",
    "arithmetic",
    "pooling",
    "products",
    "read_header",
    "rearrange",
    "require_encrypted",
    "written_bound",
]
