"""Products in which both operands are encrypted, on BFV and CKKS. See docs/schemes.md."""

from .._io.extras import require as _require

_require(None, "torch", purpose="pcmm_torch.packed")
_require("packed", "tenseal", "scipy", "zstandard", purpose="pcmm_torch.packed")

from ._keys import EvaluationKey, PublicKey, SecretKey
from ._matmul import EncryptedLinear, LinearJob, Matmul
from ._matrix import EncryptedMatrix
from ._slots import Cost
from ._sparse import SparseMatvec

__all__ = [
    "Cost",
    "EncryptedLinear",
    "EncryptedMatrix",
    "EvaluationKey",
    "LinearJob",
    "Matmul",
    "PublicKey",
    "SecretKey",
    "SparseMatvec",
]
