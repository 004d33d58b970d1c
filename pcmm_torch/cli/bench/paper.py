"""The matrices that Ramapragada and Banerjee timed, and their results (IACR CiC 2(1), 2025)."""

import numpy as np

from .workloads import Matrix

SIZES = (8, 16, 32, 64, 128, 256, 512)

_CUSSEN_SECONDS = {
    4: (0.02, 0.09, 0.43, 2.46, 14.31, 95.5, 687.85),
    8: (0.05, 0.18, 0.7, 3.65, 20.96, 139.56, 932.97),
    12: (0.1, 0.5, 1.71, 7.13, 34.53, 198.54, 1305.7),
    16: (0.12, 0.91, 4.93, 17.14, 69.5, 334.51, 1862.09),
}
BITS = tuple(_CUSSEN_SECONDS)


def pi5_seconds(size: int, bits: int) -> float:
    """Their Table 9: Cussen's method on square matrices, with MIRACL on a Raspberry Pi 5."""
    return _CUSSEN_SECONDS[bits][SIZES.index(size)]


def unsigned_weights(rows: int, columns: int, bits: int) -> Matrix:
    return np.random.default_rng(0).integers(1, 2**bits, (rows, columns))
