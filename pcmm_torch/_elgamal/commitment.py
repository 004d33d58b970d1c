"""Commitments to a layer's weights, against which a client checks what set-up has shown it."""

import functools

import numpy as np
from numpy.typing import NDArray

from .. import _native
from .._plan.kernel import Kernel
from .._plan.layout import layout_along, run_matrix
from .._plan.matrix import Matrix, block_diagonal
from . import points
from .compact import POINT_BYTES, POINTS
from .hash_to_curve import hash_to_curve

_TAG = b"PCMM-TORCH-V01-CS01-with-P256_XMD:SHA-256_SSWU_RO_"


@functools.lru_cache(maxsize=4)
def _bases(count: int) -> NDArray[np.uint64]:
    """A point for each output. Nobody knows a relation between them."""
    return hash_to_curve((index.to_bytes(8) for index in range(count)), _TAG)


def commit(kernel: Kernel) -> NDArray[np.uint8]:
    """For each input channel and tap, the sum over outputs of weight × base, as bytes."""
    geometry = kernel.geometry
    rows, groups = geometry.by_output(kernel.weights), getattr(geometry, "groups", 1)
    blocks = rows.reshape(groups, -1, rows.shape[1]).swapaxes(1, 2)
    matrix: Matrix = block_diagonal(blocks, "auto")
    bases, layout = _bases(len(rows))[:, None], layout_along((len(rows),), (0,))
    sums = run_matrix(POINTS, matrix, bases, layout, matrix.shape[:1], (0,))
    return points.encode(sums).reshape(-1, geometry.taps, POINT_BYTES)


def matches(key: _native.LayerKey, outputs: int, commitments: NDArray[np.uint8]) -> bool:
    """Whether a key that has been set up was answered with the weights that were committed to."""
    return key.matches(points.job(), _bases(outputs), points.decode(commitments))
