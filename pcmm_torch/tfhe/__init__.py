"""Integer arithmetic, ReLU included, that a server does alone: PARMESAN over TFHE.

After Klemsa and Önen, "PARMESAN: Parallel ARithMEticS over ENcrypted data". The primitives come
from the opt-in package in tfhe-native/, which `make tfhe` builds. See docs/schemes.md.
"""

from .._io.extras import require as _require

_require(None, "torch", purpose="pcmm_torch.tfhe")

from ._integers import EncryptedIntegers
from ._keys import EvaluationKey, SecretKey

__all__ = ["EncryptedIntegers", "EvaluationKey", "SecretKey"]
