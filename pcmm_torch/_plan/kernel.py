"""Integer weights with their geometry, as every encrypted layer runs them, and in the clear."""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .._io.limits import check_bound
from .._io.plain import INT64_MAX, Floats, Integers
from .._io.terminal import Progress
from .._native import Program
from .._pickles import pickled
from .geometry import Array, ConvGeometry, Geometry, Shape
from .matrix import DenseMatrix, Matrix, block_diagonal, integer_weights, row_blocks
from .patches import convolve, convolve_transposed, overlap_additions, patch_places
from .scheme import Cipher, Summable

EXACT_IN_FLOAT64 = 2**53
_AT_ONCE = 2**21  # values in one copy of patches


def float_product(geometry: Geometry, x: Array, weight: Array) -> Floats:
    """In float64, with no bias, and in pieces, so that weights and patches stay small."""
    y = np.empty(geometry.output_shape(x.shape))
    if not y.size:
        return y
    if not isinstance(geometry, ConvGeometry):
        rows = x.reshape(-1, x.shape[-1]).astype(np.float64, copy=False)
        for block in row_blocks(*weight.shape):
            y.reshape(len(rows), -1)[:, block] = rows @ weight[block].astype(np.float64).T
        return y
    sizes, tables, groups = x.shape[-geometry.dims :], geometry.sources(x.shape), geometry.groups
    samples = x.reshape(-1, geometry.in_channels, math.prod(sizes))
    results = y.reshape(len(samples), geometry.out_channels, -1)
    blocks = geometry.by_output(weight).reshape(groups, geometry.out_channels // groups, -1)
    blocks = blocks.astype(np.float64)
    places = results.shape[-1]
    columns = max(_AT_ONCE // (groups * blocks.shape[-1]), 1)
    for first in range(0, len(samples), step := max(columns // places, 1)):
        part = samples[first : first + step]
        part = np.concatenate([part, np.zeros((*part.shape[:2], 1))], -1)  # what -1 reads
        for start in range(0, places, columns):
            outputs = np.arange(start, min(start + columns, places))
            patches = part.take(patch_places(tables, sizes, outputs).T, axis=-1)
            product = blocks @ patches.reshape(len(part), groups, -1, len(outputs))
            results[first : first + step, :, start : start + columns] = product.reshape(
                len(part), -1, len(outputs)
            )
    return y


def exact_product(
    geometry: Geometry, x: Integers, weight: Array, gain: int, bound: int
) -> Integers:
    """As int64. Inputs within ±`bound` are cut in halves until float64 holds every sum."""
    if gain * bound <= EXACT_IN_FLOAT64:
        return float_product(geometry, x, weight).astype(np.int64)
    shift = bound.bit_length() // 2
    high = exact_product(geometry, x >> shift, weight, gain, (bound >> shift) + 1)
    low = exact_product(geometry, x & (2**shift - 1), weight, gain, 2**shift - 1)
    return np.asarray((high << shift) + low)


def _block_shape(geometry: Geometry) -> tuple[int, int, int]:
    """The plan's matrix is block diagonal: the count of its blocks, their rows and their columns.

    A convolution has a column for each input channel and tap. A transposed one has a row for each
    output channel and tap instead, so it never meets the zeros that its stride would insert.
    """
    groups = geometry.groups
    first, *rest = geometry.weight_shape
    sides = (first // groups, math.prod(rest))
    return (groups, sides[1], sides[0]) if geometry.transposed else (groups, *sides)


def _matrix_of(geometry: Geometry, weights: NDArray[Any], method: str) -> Matrix:
    groups, rows, columns = _block_shape(geometry)
    if geometry.transposed:
        blocks = weights.reshape(groups, columns, rows).swapaxes(1, 2)
    else:
        blocks = weights.reshape(groups, rows, columns)
    return block_diagonal(blocks, method)


def _weights_of(geometry: Geometry, matrix: Matrix) -> NDArray[Any]:
    """The inverse of `_matrix_of`."""
    groups, rows, columns = _block_shape(geometry)
    if matrix.shape != (groups * rows, groups * columns):
        raise ValueError(
            f"a plan of shape {matrix.shape} does not fit weights of shape {geometry.weight_shape}"
        )
    if groups == 1 and isinstance(matrix, DenseMatrix):
        blocks = matrix.weights[None]
    else:
        row, column, values = matrix.entries()
        if (row // rows != column // columns).any():
            raise ValueError(f"the plan has weights that join the layer's {groups} groups")
        blocks = np.zeros((groups, rows, columns), values.dtype)
        blocks[row // rows, row % rows, column % columns] = values
    return (blocks.swapaxes(1, 2) if geometry.transposed else blocks).reshape(geometry.weight_shape)


@pickled
class Kernel:
    """Immutable. Its one plan is compiled when a ciphertext first needs it."""

    def __init__(self, geometry: Geometry, weights: object, method: str = "auto") -> None:
        array = integer_weights(weights)
        if array.shape != geometry.weight_shape:
            raise ValueError(f"the weights have shape {array.shape}, not {geometry.weight_shape}")
        self.geometry = geometry
        self.matrix = _matrix_of(geometry, array, method)

    @classmethod
    def from_matrix(cls, geometry: Geometry, matrix: Matrix) -> Self:
        """The kernel whose plan has this matrix, which need not be compiled."""
        _weights_of(geometry, matrix)
        kernel = cls.__new__(cls)
        kernel.geometry, kernel.matrix = geometry, matrix
        return kernel

    def with_geometry(self, geometry: Geometry) -> Self:
        """The same weights and plan under another padding, stride or dilation."""
        if geometry == self.geometry:
            return self
        old, new = (
            (g.weight_shape, _block_shape(g), g.transposed) for g in (self.geometry, geometry)
        )
        if old != new:
            raise ValueError(f"weights made for {self.geometry} do not fit {geometry}")
        kernel = copy.copy(self)
        kernel.geometry = geometry
        return kernel

    def for_request(self, shape: Sequence[int]) -> "Kernel":
        """This kernel, or for a convolution's set-up one that is made for that request alone."""
        own = self.geometry
        if (geometry := own.for_request(shape)) is own:
            return self
        if own.taps == 1 or own.transposed:  # its plan has a row for each tap already
            return Kernel.from_matrix(geometry, self.matrix)
        by_tap = self.weights.reshape(*own.weight_shape[:2], -1).swapaxes(1, 2)
        return Kernel(geometry, by_tap.reshape(geometry.weight_shape))

    @property
    def weights(self) -> NDArray[Any]:
        """In torch's layout and the narrowest dtype. It may share memory, so do not modify it."""
        return _weights_of(self.geometry, self.matrix)

    @functools.cached_property
    def _program(self) -> Program:
        return self.matrix.compiled()[0]

    @functools.cached_property
    def gain(self) -> int:
        """The largest L1 norm of the weights that meet in one output."""
        geometry = self.geometry
        if not isinstance(geometry, ConvGeometry) or not geometry.transposed:
            return self.matrix.gain
        # Two taps meet in an output only if their offsets agree modulo the stride.
        offsets = np.indices(geometry.kernel_size).reshape(geometry.dims, -1).T * geometry.dilation
        _, phases = np.unique(offsets % geometry.stride, axis=0, return_inverse=True)
        norms = np.abs(geometry.by_output(self.weights), dtype=np.int64)
        by_tap = norms.reshape(geometry.out_channels, -1, len(offsets)).sum(axis=1)
        by_phase = np.zeros_like(by_tap.T)
        np.add.at(by_phase, phases.ravel(), by_tap.T)
        return int(by_phase.max())

    def additions(self, shape: Sequence[int]) -> int:
        """Ciphertext additions and doublings for an input of `shape`."""
        geometry = self.geometry
        total = self.matrix.additions * geometry.columns(shape)
        if isinstance(geometry, ConvGeometry) and geometry.transposed:
            total += overlap_additions(geometry, shape)
        return total

    def apply(
        self, scheme: Summable, cipher: Cipher, shape: Shape, progress: Progress | None = None
    ) -> Cipher:
        """The product with flat ciphertexts, which make an input of a `shape` that fits."""
        geometry = self.geometry
        if not len(cipher):
            return cipher
        if isinstance(geometry, ConvGeometry):
            run = convolve_transposed if geometry.transposed else convolve
            return run(geometry, self.matrix, scheme, cipher, shape, progress)
        outputs, inputs = self.matrix.shape
        samples = np.arange(len(cipher) // inputs)
        source, target = ((np.arange(size), samples * size) for size in (inputs, outputs))
        result = scheme.zeros(len(samples) * outputs)
        scheme.run(self._program, cipher, source, result, target, progress)
        return result

    def simulate(self, x: Integers, bound: int) -> Integers:
        """The int64 result that encrypting whole numbers within ±`bound` would give."""
        check_bound(self.gain * bound, INT64_MAX, "this layer")
        check_bound(4 * self.gain, EXACT_IN_FLOAT64, "simulating this layer")
        return exact_product(self.geometry, x, self.weights, self.gain, bound)

    def __getstate__(self) -> dict[str, Any]:
        return {"geometry": self.geometry, "matrix": self.matrix}
