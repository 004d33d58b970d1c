"""Reads the weights that `pcmm apply` takes, and applies them to encrypted samples.

The weights become integers, with one unit for each output. They are kept exactly where the results
then fit, and are otherwise rounded.
"""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._data.matrix_market import is_matrix_market, parse_matrix_market
from .._data.sources import Titles, is_safetensors, read_numbers, titles_of
from .._data.text import CsvOptions
from .._elgamal.points import giant_steps
from .._errors import FormatError, RangeError
from .._io.container import Container, unpack
from .._io.limits import check_shape, limit, read_file
from .._io.plain import Dtype, Floats
from .._io.terminal import Progress
from .._plan import matrix as stored
from .._plan.matrix import MAX_WEIGHT, Matrix, SparseMatrix
from .._plan.patches import layout_along, run_matrix
from .._plan.scheme import Indices, is_elgamal
from .._tensor import tensor as wire
from .._tensor.scales import checked_scale
from .._tensor.tensor import EncryptedTensor
from ._samples import Samples, require_room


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
            f"row {rows[entry] + 1}, column {columns[entry] + 1} of {name} is not a finite number"
        )
    return Weights(name, matrix.shape, rows, columns, matrix.data.astype(np.float64))


_USUAL_BITS = 12
_FEWEST_BITS = 8
_EXACT_SHARE = 16  # exact decimals may cost one part in this many of max_giant_steps
_TOLERANCE = 1e-14  # a few roundings of float64


class Scores(NamedTuple):
    tensor: EncryptedTensor
    method: str
    additions: int  # for each sample
    bits: int | None  # None if no weight was rounded
    error: float  # the most that rounding can add to an output, as a share of its range


class _Terms:
    """What each non-zero weight adds to its output for one step of its column."""

    def __init__(self, weights: Weights, steps: Floats, limits: Floats) -> None:
        self.rows, self.outputs = weights.rows, weights.shape[0]
        self.steps, self.limits = steps[weights.columns], limits[weights.columns]
        self.values = weights.values * self.steps

    def largest(self, values: Floats) -> Floats:
        """The largest magnitude for each output, or 1 if it has only zeros."""
        peaks = np.zeros(self.outputs)
        np.maximum.at(peaks, self.rows, np.abs(values))
        return np.where(peaks > 0, peaks, 1.0)

    def reach(self, values: Floats) -> Floats:
        """How large each output can be, with `values` for weights."""
        return np.bincount(self.rows, np.abs(values) * self.limits, self.outputs).astype(np.float64)

    def counted_in(self, units: Floats) -> Floats:
        return np.rint(self.values / units[self.rows])

    def error(self, units: Floats) -> float:
        """The most that counting in `units` can move any output, as a share of its reach."""
        errors = self.reach(self.counted_in(units) * units[self.rows] - self.values)
        ranges = self.reach(self.values)
        return float((errors / np.where(ranges > 0, ranges, 1)).max())

    def exact_units(self) -> Floats:
        """The largest unit of which an output's terms are all multiples; NaN if there is none.

        It is looked for among the decimal fractions of the finest step.
        """
        finest = 1 / self.largest(1 / self.steps)
        units = finest * 10 ** np.ceil(np.log10(self.largest(self.values) / finest / MAX_WEIGHT))
        counts = self.counted_in(units)
        misses = np.abs(counts * units[self.rows] - self.values) > _TOLERANCE * np.abs(self.values)
        exact = np.bincount(self.rows, misses, self.outputs) == 0
        divisors = np.zeros(self.outputs, np.int64)
        kept = exact[self.rows]
        np.gcd.at(divisors, self.rows[kept], counts[kept].astype(np.int64))
        tidy = [float(f"{unit:.14g}") for unit in (units * np.maximum(divisors, 1)).tolist()]
        return np.where(exact, tidy, np.nan)

    def rounded_units(self, bits: int) -> Floats:
        """Units that give `bits` to the weight that can add most to each output."""
        shares = self.limits / max(self.limits.max(initial=0), 1)
        units: Floats = self.largest(self.values * shares) / (2 ** (bits - 1) - 1)
        return np.maximum(units, self.largest(self.values) / MAX_WEIGHT)


def _comfortable_bound(x: EncryptedTensor, count: int) -> float:
    """The largest bound at which `count` results can be decrypted within the limit on work."""
    bound = min(x._scheme.max_bound, 2**1000)
    if is_elgamal(x._scheme.name):
        while bound > 2**24 and giant_steps(count, bound) > limit("max_giant_steps"):
            bound //= 2
    return float(bound)


def _choose_units(
    terms: _Terms, x: EncryptedTensor, shape: tuple[int, ...], bits: int | None
) -> tuple[Floats, int | None]:
    """A unit for each output, and the bits of those that are rounded."""
    if bits is not None:
        return terms.rounded_units(bits), bits
    room = _comfortable_bound(x, math.prod(shape))
    exact_room = _comfortable_bound(x, _EXACT_SHARE * math.prod(shape))
    exact = terms.exact_units()
    exact_reach = np.where(np.isnan(exact), np.inf, terms.reach(terms.counted_in(exact)))
    if exact_reach.max() <= exact_room:
        return exact, None
    for bits in range(_USUAL_BITS, _FEWEST_BITS - 1, -1):
        units = terms.rounded_units(bits)
        reach = np.minimum(terms.reach(terms.counted_in(units)), exact_reach).max()
        if reach <= room:
            break
    # The largest bound sets the time to decrypt, so below it an output is exact for free.
    return np.where(exact_reach <= reach, exact, units), bits


def _matrix(weights: Weights, integers: Floats, method: str) -> Matrix:
    saved = weights.compiled
    if saved and method in ("auto", saved.method) and np.array_equal(integers, weights.values):
        return saved
    values = integers.astype(np.int64)
    if 4 * len(values) < math.prod(weights.shape):
        return SparseMatrix.of_entries(weights.shape, weights.rows, weights.columns, values, method)
    dense = np.zeros(weights.shape, np.int64)
    dense[weights.rows, weights.columns] = values
    return Matrix.of(dense, method)


def score(
    weights: Weights, samples: Samples, bits: int | None, method: str, progress: Progress
) -> Scores:
    """`samples @ weights.T`. Given `bits`, the weights are rounded even if they need not be."""
    shape = (*samples.tensor.shape[:-1], weights.shape[0])
    check_shape(shape, "the result")
    x, steps = samples.in_steps(), samples.steps
    limits = samples.limits if x.bound == samples.tensor.bound else Samples.of(x).limits
    with np.errstate(all="ignore"):
        terms = _Terms(weights, steps, limits)
        if not np.isfinite(terms.reach(terms.values)).all():
            raise RangeError(f"the results of {weights.name} could pass float64. Scale it down.")

    whole = bits is None and np.array_equal(weights.values, np.rint(weights.values))
    integer = whole and x._dtype == "int64"
    if integer and (past := np.abs(weights.values) > MAX_WEIGHT).any():
        entry = past.argmax()
        raise RangeError(
            f"the weight of output {weights.rows[entry] + 1} and input "
            f"{weights.columns[entry] + 1} in {weights.name} is too large, as integers stay exact "
            "only up to 2**31. Divide the weights by a common factor, or give --bits to round them."
        )
    if integer or (whole and weights.compiled and steps.min() == steps.max()):
        units, integers = np.full(shape[-1], steps[0]), weights.values
    else:
        with np.errstate(all="ignore"):  # the checks below catch what leaves float64
            if whole:
                units = terms.exact_units()
            else:
                units, bits = _choose_units(terms, x, shape, bits)
        if whole and np.isnan(units).any():
            raise RangeError(
                f"the integer weights in {weights.name} stay exact only up to 2**31, counted in "
                "the finest step of the data. Give --bits to round them, or encrypt with a coarser "
                "--step, such as 1 for integers."
            )
        checked_scale(units)
        integers = terms.counted_in(units)

    reach = terms.reach(integers).max()
    bound = math.ceil(reach if reach < 2**53 else reach * (1 + 1e-9))
    if integer:
        remedy = "Lower --max-abs"
    elif whole:
        remedy = "Give --bits to round the weights, encrypt with a coarser --step (1 for integers)"
    else:
        remedy = "Encrypt with a coarser --step, lower --bits"
    require_room(bound, x.public_key, "a result", remedy)

    matrix, axes = _matrix(weights, integers, method), (x.ndim - 1,)
    program, method = matrix.compiled()
    layout = layout_along(x.shape, axes)
    cipher = run_matrix(x._scheme, matrix, x._cipher, layout, shape, axes, progress)
    dtype: Dtype = "int64" if integer else "float64"
    scale = checked_scale(x._scale * units)
    tensor = x._with(cipher, shape=shape, scale=scale, bound=bound, dtype=dtype)

    error = 0.0 if bits is None else terms.error(units)
    return Scores(tensor, method, program.additions, bits, error)
