"""`Plan`: a compiled integer matrix as users hold it, to multiply encrypted tensors by."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from .._display.progress import Progress
from .._io.atomic import StrPath
from .._io.container import pack, read_container, unpack, write_container
from .._io.extras import torch_for
from .._native import Program
from .._pickles import pickled
from .._plan.matrix import DenseMatrix, Matrix
from .._plan.stored import FORMAT, VERSION, restore_plan, store_plan
from .products import matrix_times
from .tensor import EncryptedTensor, require_encrypted


@pickled
class Plan:
    """An integer matrix, ready to multiply encrypted tensors under any key. It is immutable.

    Make one with `Plan.compile` or `Plan.load`, then use it as `plan @ enc`.
    """

    __slots__ = ("_matrix",)

    def __init__(self, matrix: Matrix) -> None:
        if not isinstance(matrix, Matrix):
            raise TypeError("make a plan with Plan.compile(weights) or Plan.load(path)")
        if 0 in matrix.shape:
            raise ValueError(f"a plan needs a row and a column, but the shape is {matrix.shape}")
        matrix.compiled()
        self._matrix = matrix

    @classmethod
    def compile(cls, weights: object, *, method: str = "auto") -> Self:
        """Compile a dense or sparse matrix of integers within ±2**31.

        `method` is "bitplane", "cussen", "schoolbook", or "auto" for the cheapest of them.
        """
        return cls(Matrix.of(weights, method))

    @property
    def shape(self) -> tuple[int, int]:
        """(outputs, inputs)."""
        return self._matrix.shape

    @property
    def method(self) -> str:
        """The planner that made the program; never "auto"."""
        return self._matrix.planner

    @property
    def additions(self) -> int:
        """Ciphertext additions and doublings for each column of the input."""
        return self._matrix.additions

    @property
    def gain(self) -> int:
        """The largest row L1 norm. A product's bound is this times the input's."""
        return self._matrix.gain

    @property
    def weights(self) -> Any:
        """The matrix as a new tensor of the narrowest integer dtype; sparse if it was given so."""
        torch, matrix = torch_for("Plan.weights"), self._matrix
        if isinstance(matrix, DenseMatrix):
            return torch.from_numpy(matrix.weights.copy())
        *places, values = matrix.entries()
        parts = (torch.from_numpy(part) for part in (np.stack(places), values.copy()))
        return torch.sparse_coo_tensor(*parts, self.shape, check_invariants=False).coalesce()

    @property
    def _program(self) -> Program:
        return self._matrix.compiled()[0]

    def matmul(self, x: EncryptedTensor, *, progress: Progress | None = None) -> EncryptedTensor:
        """The product with `x` of shape (n,) or (..., n, l), as in `torch.matmul`.

        `progress(done, total)` is called now and then.
        """
        return matrix_times(self._matrix, require_encrypted(x, "a plan"), progress)

    def __matmul__(self, x: EncryptedTensor) -> EncryptedTensor:
        return self.matmul(x)

    def save(self, path: StrPath) -> None:
        """Write the weights and the program."""
        write_container(path, FORMAT, VERSION, *store_plan(self._matrix))

    @staticmethod
    def load(path: StrPath) -> "Plan":
        """Read a plan, checking its program against its weights."""
        return Plan(restore_plan(read_container(path, FORMAT, VERSION)))

    def __reduce__(self) -> tuple[Callable[[bytes], "Plan"], tuple[bytes]]:
        return self._from_bytes, (pack(FORMAT, VERSION, *store_plan(self._matrix)),)

    @classmethod
    def _from_bytes(cls, data: bytes) -> Self:
        return cls(restore_plan(unpack(data, FORMAT, VERSION)))

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        return f"Plan(shape={self.shape}, method={self.method!r}, additions={self.additions})"
