"""The paper's Tables 1, 2, 5 and 6, from this package's own compression.

Tables 5 and 6 count point additions. A ciphertext is two points, and the paper's ladder takes 2t
additions, so adding ciphertexts costs 2 and multiplying one costs 4t.
"""

import numpy as np

from pcmm_torch import _native
from pcmm_torch.cli.bench.survey import unsigned_weights

VECTORS = 1000


def strassen_additions(size: int, bits: int) -> int:
    """Each halving makes 7 products and 13 sums of encrypted blocks."""
    products = 7 ** (size.bit_length() - 1)
    return 4 * bits * products + 26 * (products - size**2) // 3


def counts(size: int, bits: int, vectors: int = VECTORS) -> dict[str, int]:
    lengths = [_native.cussen_lengths(vector) for vector in unsigned_weights(vectors, size, bits)]
    *rebuilt, multiplications = (round(mean) for mean in np.mean(lengths, axis=0))
    additions = sum(rebuilt)
    schoolbook, cussen = 4 * bits * size, 4 * bits * multiplications + 2 * additions
    accumulation = 2 * size**2 * (size - 1)
    return {
        "t": bits,
        "n": size,
        "t1_multiplications": multiplications,
        "t2_additions": additions,
        "t5_schoolbook": schoolbook,
        "t5_cussen": cussen,
        "t6_schoolbook": size**2 * schoolbook + accumulation,
        "t6_strassen": strassen_additions(size, bits),
        "t6_cussen": size**2 * cussen + accumulation,
    }
