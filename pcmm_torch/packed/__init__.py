"""Products in which both operands are encrypted, on BFV and CKKS. See docs/packed.md."""

try:
    import scipy.sparse as _scipy  # noqa: F401
    import tenseal.sealapi as _sealapi  # noqa: F401
except ImportError as _error:
    raise ImportError(
        f"pcmm_torch.packed needs the extra 'packed' ({_error}). In a clone, run: "
        "pip install '.[packed]'"
    ) from _error

from ._keys import EvaluationKey, PublicKey, SecretKey
from ._linear import EncryptedLinear, LinearJob
from ._matmul import Matmul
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
