"""Paillier encryption, for results of any size: other keys for the same tensors and layers.

Nothing here is constant-time, and re-randomising hides the weights only if the key's modulus was
made honestly.
"""

try:
    import gmpy2 as _gmpy2  # noqa: F401
except ImportError as _error:
    raise ImportError(
        "pcmm_torch.paillier needs the extra 'paillier'. In a clone, run: pip install '.[paillier]'"
    ) from _error

from ._keys import PublicKey, SecretKey
from ._phe import from_phe, to_phe

__all__ = ["PublicKey", "SecretKey", "from_phe", "to_phe"]
