"""Integer weights with their geometry: what every encrypted layer and converted model runs."""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from .._elgamal.backend import Progress
from .._elgamal.points import MAX_BOUND
from .._io.plain import INT64_MAX, Floats
from .._scheme.scheme import check_bound
from .._tensor.arithmetic import aligned
from .._tensor.plan import Plan
from .._tensor.products import layout_along, run_matrix
from .._tensor.tensor import EncryptedTensor, require_encrypted
from .geometry import ConvGeometry, Geometry
from .matrix import DenseMatrix, Matrix, SparseMatrix, integer_weights, row_blocks
from .patches import convolve, convolve_transposed, overlap_additions

_EXACT_IN_FLOAT64 = 2**53
_SIMULATED_AT_ONCE = 2**23  # float64 values in torch's im2col copy


def _block_shape(geometry: Geometry) -> tuple[int, int, int]:
    """The plan's matrix is block diagonal: the count of its blocks, their rows and their columns.

    A convolution has a column for each input channel and tap. A transposed one has a row for each
    output channel and tap instead, so it never meets the zeros that its stride would insert.
    """
    groups = geometry.groups if isinstance(geometry, ConvGeometry) else 1
    first, *rest = geometry.weight_shape
    sides = (first // groups, math.prod(rest))
    return (groups, sides[1], sides[0]) if _is_transposed(geometry) else (groups, *sides)


def _is_transposed(geometry: Geometry) -> bool:
    return isinstance(geometry, ConvGeometry) and geometry.transposed


def _matrix_of(geometry: Geometry, weights: NDArray[Any], method: str) -> Matrix:
    groups, rows, columns = _block_shape(geometry)
    if _is_transposed(geometry):
        blocks = weights.reshape(groups, columns, rows).swapaxes(1, 2)
    else:
        blocks = weights.reshape(groups, rows, columns)
    if groups == 1:
        return Matrix.of(blocks[0], method)
    group, row, column = blocks.nonzero()
    shape, values = (groups * rows, groups * columns), blocks[group, row, column]
    return SparseMatrix.of_entries(
        shape, group * rows + row, group * columns + column, values, method
    )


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
    return (blocks.swapaxes(1, 2) if _is_transposed(geometry) else blocks).reshape(
        geometry.weight_shape
    )


class Kernel:
    """Immutable. Its one plan is compiled when a ciphertext first needs it."""

    def __init__(self, geometry: Geometry, weights: object, method: str = "auto") -> None:
        array = integer_weights(weights)
        if array.shape != geometry.weight_shape:
            raise ValueError(f"the weights have shape {array.shape}, not {geometry.weight_shape}")
        self.geometry = geometry
        self._matrix = _matrix_of(geometry, array, method)

    @classmethod
    def from_matrix(cls, geometry: Geometry, matrix: Matrix) -> Self:
        """The kernel whose plan has this matrix, which need not be compiled."""
        _weights_of(geometry, matrix)
        kernel = cls.__new__(cls)
        kernel.geometry, kernel._matrix = geometry, matrix
        return kernel

    def with_geometry(self, geometry: Geometry) -> Self:
        """The same weights and plan under another padding, stride or dilation."""
        if geometry == self.geometry:
            return self
        old, new = (
            (g.weight_shape, _block_shape(g), _is_transposed(g)) for g in (self.geometry, geometry)
        )
        if old != new:
            raise ValueError(f"weights made for {self.geometry} do not fit {geometry}")
        kernel = copy.copy(self)
        kernel.geometry = geometry
        vars(kernel).pop("gain", None)
        return kernel

    @property
    def method(self) -> str:
        """The method that was asked for. `plan.method` is the one that "auto" chose."""
        return self._matrix.method

    @property
    def weights(self) -> torch.Tensor:
        """In torch's layout and the narrowest dtype. It may share memory, so do not modify it."""
        return torch.from_numpy(_weights_of(self.geometry, self._matrix))

    @property
    def plan(self) -> Plan:
        return Plan(self._matrix)

    @property
    def compiled(self) -> bool:
        return self._matrix.is_compiled

    @functools.cached_property
    def gain(self) -> int:
        """The largest L1 norm of the weights that meet in one output."""
        geometry = self.geometry
        if not isinstance(geometry, ConvGeometry) or not geometry.transposed:
            return self._matrix.gain
        # Two taps meet in an output only if their offsets agree modulo the stride.
        offsets = np.indices(geometry.kernel_size).reshape(geometry.dims, -1).T * geometry.dilation
        _, phases = np.unique(offsets % geometry.stride, axis=0, return_inverse=True)
        norms = geometry.by_output(self.weights).long().abs().numpy()
        by_tap = norms.reshape(geometry.out_channels, -1, len(offsets)).sum(axis=1)
        by_phase = np.zeros_like(by_tap.T)
        np.add.at(by_phase, phases.ravel(), by_tap.T)
        return int(by_phase.max())

    def additions(self, shape: Sequence[int]) -> int:
        """Ciphertext additions and doublings for an input of `shape`."""
        geometry = self.geometry
        total = self.plan.additions * geometry.columns(shape)
        if isinstance(geometry, ConvGeometry) and geometry.transposed:
            total += overlap_additions(geometry, shape)
        return total

    def align(self, x: EncryptedTensor) -> tuple[EncryptedTensor, Floats]:
        """`x` with one scale wherever this kernel sums, and the scale of the output."""
        geometry = self.geometry
        axes = tuple(range(x.ndim - geometry.sample_dims, x.ndim))
        if not isinstance(geometry, ConvGeometry) or geometry.groups != geometry.in_channels:
            x = aligned(x, axes)
            return x, x._scale
        x = aligned(x, axes[1:])  # depthwise, so each channel may keep its own scale
        if x._scale.ndim < len(axes) or x._scale.shape[-len(axes)] == 1:
            return x, x._scale
        return x, x._scale.repeat(geometry.out_channels // geometry.groups, -len(axes))

    def __call__(self, x: EncryptedTensor, progress: Progress | None = None) -> EncryptedTensor:
        geometry, matrix = self.geometry, self._matrix
        shape = geometry.output_shape(require_encrypted(x, "an encrypted layer").shape)
        x, scale = self.align(x)
        bound = x._checked(self.gain * x.bound, "this layer")
        if not isinstance(geometry, ConvGeometry):
            axes = (x.ndim - 1,)
            layout = layout_along(x.shape, axes)
            cipher = run_matrix(x._scheme, matrix, x._cipher, layout, shape, axes, progress)
        elif geometry.transposed:
            cipher = convolve_transposed(geometry, matrix, x, progress)
        else:
            cipher = convolve(geometry, matrix, x, progress)
        return x._with(cipher, shape=shape, scale=scale, bound=bound)

    def simulate(self, x: torch.Tensor, bound: int, max_bound: int = MAX_BOUND) -> torch.Tensor:
        """The int64 result that encrypting whole numbers within ±`bound` would give."""
        self.geometry.output_shape(x.shape)
        check_bound(self.gain * bound, min(max_bound, INT64_MAX), "this layer")
        check_bound(4 * self.gain, _EXACT_IN_FLOAT64, "simulating this layer")
        return self._exact(x.detach().cpu(), bound)

    def _exact(self, x: torch.Tensor, bound: int) -> torch.Tensor:
        if self.gain * bound <= _EXACT_IN_FLOAT64:
            return self._in_float64(x)
        shift, x = bound.bit_length() // 2, x.long()
        high = self._exact(x >> shift, (bound >> shift) + 1)
        return (high << shift) + self._exact(x & (2**shift - 1), 2**shift - 1)

    def _in_float64(self, x: torch.Tensor) -> torch.Tensor:
        """In pieces, so that neither the weights nor the patches are ever widened whole."""
        geometry, weights = self.geometry, self.weights
        result = x.new_empty(geometry.output_shape(x.shape), dtype=torch.int64)
        if not isinstance(geometry, ConvGeometry):
            x = x.double()
            for rows in row_blocks(*self._matrix.shape):
                result[..., rows] = geometry.forward(x, weights[rows].double())
            return result
        samples, results = (t if t.ndim > geometry.sample_dims else t[None] for t in (x, result))
        patches = geometry.columns(samples.shape[1:]) * max(self._matrix.shape)
        step, weights = max(_SIMULATED_AT_ONCE // patches, 1), weights.double()
        for start in range(0, len(samples), step):
            part = slice(start, start + step)
            results[part] = geometry.forward(samples[part].double(), weights)
        return result
