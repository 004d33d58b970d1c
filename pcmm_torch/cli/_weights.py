"""Reads the weights that `pcmm apply` takes: a saved plan, or a matrix in any format."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._errors import FormatError
from .._io.container import Container, unpack
from .._io.limits import read_file
from .._io.matrix_market import is_matrix_market, parse_matrix_market
from .._io.plain import Floats
from .._plan import stored
from .._plan.matrix import Matrix
from .._scheme.scheme import Indices
from .._tensor import wire
from ._titles import Titles, titles_of
from .data.records import CsvOptions
from .data.sources import is_safetensors, read_numbers


class Weights(NamedTuple):
    """The non-zero entries of a matrix, and its program if it came with one."""

    name: str
    shape: tuple[int, int]
    rows: Indices
    columns: Indices
    values: Floats  # which hold every integer that a plan can
    compiled: Matrix | None = None
    notes: tuple[str, ...] = ()
    titles: Titles = None

    def require_fit(self, shape: tuple[int, ...], name: str) -> None:
        """Refuse samples whose columns are not the inputs."""
        outputs, inputs = self.shape
        if not shape or 0 in shape:
            raise ValueError(f"{name} has the shape {shape}, and so no samples")
        if inputs != shape[-1]:
            hint = " They may be transposed." if outputs == shape[-1] else ""
            raise ValueError(
                f"the weights in {self.name} have the shape {self.shape}, but {name} has the "
                f"shape {shape}, and so needs (outputs, {shape[-1]}).{hint}"
            )


def read_weights(path: Path, options: CsvOptions) -> Weights:
    data, name = read_file(path), repr(str(path))
    if is_safetensors(data):
        return _from_plan(data, name)
    if path.suffix.lower() == ".mtx" or is_matrix_market(data):
        return _from_sparse(parse_matrix_market(data, name).tocoo(), name)
    source = read_numbers(data, path, options)
    if source.values.dtype == object:
        source.refuse_any(np.abs(source.values) > 10**308, "which no float can hold")
    matrix = np.atleast_2d(source.values)
    if matrix.ndim != 2:
        raise ValueError(f"{name} has the shape {matrix.shape}, but weights are (outputs, inputs)")
    rows, columns = matrix.nonzero()
    values = matrix[rows, columns].astype(np.float64)
    return Weights(
        name, matrix.shape, rows, columns, values, None, tuple(source.notes), titles_of(source)
    )


def _from_plan(data: bytes, name: str) -> Weights:
    if Container(data, name).fields.get("format") == wire.FORMAT:
        raise FormatError(f"{name} is a ciphertext. Give the weights first, then the ciphertexts.")
    container = unpack(data, stored.FORMAT, stored.VERSION, origin=name)
    matrix = stored.restore_plan(container)
    rows, columns, values = matrix.entries()
    return Weights(name, matrix.shape, rows, columns, values.astype(np.float64), matrix)


def _from_sparse(matrix: Any, name: str) -> Weights:
    matrix.eliminate_zeros()
    rows, columns = matrix.row.astype(np.int64), matrix.col.astype(np.int64)
    if 0 in matrix.shape:
        raise FormatError(f"{name} has the shape {matrix.shape}, and so no weights")
    if not (finite := np.isfinite(matrix.data)).all():
        entry = finite.argmin()
        raise FormatError(
            f"row {rows[entry] + 1}, column {columns[entry] + 1} of {name} is "
            f"{matrix.data[entry]}, where a finite number belongs"
        )
    return Weights(name, matrix.shape, rows, columns, matrix.data.astype(np.float64))
