"""Paillier encryption, for results of any size: other keys for the same tensors and layers.

Nothing here is constant-time, and re-randomising hides the weights only if the key's modulus was
made honestly.
"""

from .._io.extras import require as _require

_require("paillier", "gmpy2", purpose="pcmm_torch.paillier")

from ._keys import PublicKey, SecretKey, from_phe, to_phe

__all__ = ["PublicKey", "SecretKey", "from_phe", "to_phe"]
