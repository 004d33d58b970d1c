"""Encrypted samples whose columns have their own units and ranges: making and merging them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from .._data.sources import TITLE_BYTES, DataFile, Titles, is_safetensors
from .._errors import FormatError, KeyMismatchError, RangeError
from .._io.container import unpack, write_container
from .._io.files import kind_of_key
from .._io.limits import read_file
from .._io.plain import Dtype, Floats, Integers, describe_integer, peak, widen
from .._io.terminal import Progress
from .._tensor import tensor as wire
from .._tensor.arithmetic import aligned, multiply_integers, rescale
from .._tensor.key_files import Public
from .._tensor.rearrange import joined
from .._tensor.scales import checked_scale
from .._tensor.tensor import EncryptedTensor
from ._output import counted

_CHUNK_BYTES = 2**22  # of ciphertext, between reports of progress


def require_room(bound: int, key: Public, what: str, remedy: str) -> None:
    if bound > (most := key._scheme.max_bound):
        raise RangeError(
            f"{what} could reach {describe_integer(bound)} steps, but only "
            f"{describe_integer(most)} can be decrypted. {remedy}, or use a key from `pcmm keygen "
            "--scheme paillier`."
        )


class Samples(NamedTuple):
    """A tensor whose last axis is the columns, with a public limit on each column's integers.

    A tensor's own bound is one number. With a limit for each column, weights can be rounded by how
    much they can add to a result, so that a small weight on a large column survives. `titles` lets
    files that list the same columns in another order be matched.
    """

    tensor: EncryptedTensor
    limits: Floats
    titles: Titles = None

    @classmethod
    def of(cls, tensor: EncryptedTensor) -> Self:
        return cls(tensor, np.full(tensor.shape[-1:], float(tensor.bound)))

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls.parse(read_file(path), repr(str(path)))

    @classmethod
    def parse(cls, data: bytes, name: str) -> Self:
        if not is_safetensors(data) or kind_of_key(data):
            raise FormatError(
                f"{name} is not a ciphertext. Give what `pcmm encrypt` or `pcmm apply` wrote."
            )
        container = unpack(data, wire.FORMAT, wire.VERSION, origin=name, screen=wire.screen)
        tensor = EncryptedTensor(*wire.restore(container), fresh=True)
        samples, columns = cls.of(tensor), tuple(tensor.shape[-1:])
        if "limits" in container.names:
            limits = container.array("limits", np.float64, columns)
            if not ((limits >= 0) & (limits <= float(tensor.bound))).all():
                raise container.error("limits", f"are not from 0 to the bound, {tensor.bound}")
            samples = samples._replace(limits=np.ceil(limits))
        if "titles" in container.names:
            titles = container.array("titles", np.uint8, (*columns, TITLE_BYTES))
            samples = samples._replace(titles=tuple(map(bytes, np.atleast_2d(titles))))
        return samples

    def save(self, path: Path) -> None:
        fields, arrays = wire.store(self.tensor._outgoing())
        if self.limits.min() < self.limits.max():
            arrays["limits"] = self.limits
        if self.titles:
            arrays["titles"] = np.array([*map(list, self.titles)], np.uint8)
        write_container(path, wire.FORMAT, wire.VERSION, fields, arrays)

    def reordered(self, order: list[int]) -> "Samples":
        return Samples(self.tensor._picked(self.tensor._positions[..., order]), self.limits[order])

    @property
    def steps(self) -> Floats:
        """The finest scale in each column."""
        scale = np.atleast_1d(self.tensor._scale)
        return np.broadcast_to(scale.min(tuple(range(scale.ndim - 1))), self.limits.shape)

    def in_steps(self) -> EncryptedTensor:
        """The tensor with each column's step divided out, so that the columns can be added."""
        x = self.tensor
        return aligned(rescale(x, x._scale / self.steps, x._dtype), (x.ndim - 1,))


class Rounded(NamedTuple):
    """Plain samples, ready to encrypt: a value is its integer times its column's step."""

    integers: Integers
    steps: Floats | None  # None for integers that are kept as they are
    limits: Integers
    clipped: int


def default_step(max_abs: float) -> float:
    """The power of ten that keeps 5 digits, and keeps whole numbers whole below 10**8.

    It depends on the stated range alone. Decimal data that has no more digits stays exact.
    """
    exponent = math.floor(math.log10(max_abs))
    return float(f"1e{min(exponent - 4, max(exponent - 7, 0))}")


def _for_each_column(numbers: Sequence[float], option: str, source: DataFile) -> list[float]:
    columns: int = source.values.shape[-1]
    if len(numbers) not in (1, columns):
        raise ValueError(
            f"{option} has {len(numbers)} values, but {source.name} has the shape "
            f"{source.values.shape}, with {counted(columns, 'column')}. Give one value, or one for "
            "each column, with a point for a decimal mark."
        )
    return list(numbers) * (columns // len(numbers))


def round_samples(
    source: DataFile, max_abs: Sequence[float], steps: Sequence[float] | None, *, clip: bool
) -> Rounded:
    """Integers stay as they are unless `steps` is given."""
    ranges = _for_each_column(max_abs, "--max-abs", source)
    if source.values.dtype.kind != "f" and steps is None:
        scale, integers = None, widen(source.values)
        limits = widen(np.array([math.floor(most) for most in ranges], object))
    else:
        scale = np.array(_for_each_column(steps or [*map(default_step, ranges)], "--step", source))
        scale = np.broadcast_to(checked_scale(scale.astype(np.float64)), len(ranges))
        with np.errstate(over="ignore"):
            integers = np.rint(source.values.astype(np.float64) / scale)
            counts = np.rint(np.array(ranges, np.float64) / scale)
        if not (fits := (counts >= 1) & (counts < np.inf)).all():
            column = int(fits.argmin())
            raise ValueError(
                f"a step of {scale[column]:g} cannot count up to {ranges[column]:g}. Give a --step "
                "that is some powers of ten below --max-abs."
            )
        limits = widen(counts)
    outside = (integers > limits) | (integers < -limits)
    if outside.any() and not clip:
        index = tuple(map(int, np.argwhere(outside)[0]))
        raise RangeError(
            f"{source.place(index)} is {source.values[index]}, past its --max-abs of "
            f"{ranges[index[-1]]}. Raise --max-abs, or give --clip to clamp such values."
        )
    return Rounded(widen(np.clip(integers, -limits, limits)), scale, limits, int(outside.sum()))


def encrypt_samples(rounded: Rounded, key: Public, progress: Progress) -> Samples:
    bound, scheme, flat = peak(rounded.limits), key._scheme, rounded.integers.ravel()
    require_room(bound, key, "the data", "Lower --max-abs, give a coarser --step")
    parts = []
    for start in range(0, len(flat), size := chunk_size(key)):
        parts.append(scheme.encrypt(flat[start : start + size], bound))
        progress(start + len(parts[-1]), len(flat))
    whole = rounded.steps is None
    scale = checked_scale(np.array(1.0) if rounded.steps is None else rounded.steps)
    dtype: Dtype = "int64" if whole else "float64"
    tensor = EncryptedTensor(
        key, np.concatenate(parts), rounded.integers.shape, scale, bound, dtype, fresh=True
    )
    return Samples(tensor, rounded.limits.astype(np.float64))


def chunk_size(key: Public) -> int:
    """How many values to take at a time. The cost of one grows with the cube of its size."""
    return max(_CHUNK_BYTES * 66**2 // key._scheme.ciphertext_bytes**3, 1)


def merge(parts: Sequence[Samples], names: Sequence[str], *, add: bool) -> Samples:
    """The rows of all the files one after another, or with `add`, their sums."""
    if len(parts) == 1:
        return parts[0]
    first = parts[0].tensor
    for (x, *_), name in zip(parts, names, strict=True):
        if x.public_key != first.public_key:
            raise KeyMismatchError(
                f"{name} is for the key {x.public_key.fingerprint}, but {names[0]} is for "
                f"{first.public_key.fingerprint}. Encrypt all with one public key."
            )
        if x.shape[-1] != first.shape[-1] or (add and x.shape != first.shape):
            need = "one shape to be added" if add else "the same columns"
            raise ValueError(
                f"{name} has the shape {tuple(x.shape)}, but {names[0]} has {tuple(first.shape)}. "
                f"The files need {need}."
            )
    steps = np.min([part.steps for part in parts], axis=0)
    tensors, limits, _ = zip(*map(_refined, parts, names, [steps] * len(parts)), strict=True)
    if add:
        bound = sum(x.bound for x in tensors)
        require_room(bound, first.public_key, "the sum", "Encrypt with a coarser --step")
        return Samples(sum(tensors[1:], tensors[0]), np.sum(limits, axis=0))
    rows = joined(tensors, lambda each: np.concatenate([*map(_in_rows, each)]))
    return Samples(rows, np.max(limits, axis=0))


def _in_rows(positions: Integers) -> Integers:
    return positions.reshape(-1, positions.shape[-1])


def _refined(part: Samples, name: str, steps: Floats) -> Samples:
    """The same values counted in finer steps, such as whole degrees in thousandths."""
    if np.array_equal(part.steps, steps):
        return part
    ratios = part.steps / steps
    factors = np.rint(ratios)
    if (odd := np.abs(ratios - factors) > 1e-14 * ratios).any():
        column = int(odd.argmax())
        raise ValueError(
            f"column {column + 1} of {name} has a step of {part.steps[column]:.9g}, which is no "
            f"multiple of another file's {steps[column]:.9g}. Encrypt all with the same --step."
        )
    x, limits = part.tensor, part.limits * factors
    bound = math.ceil(limits.max())
    require_room(bound, x.public_key, name, "Encrypt all the files with one --step")
    # The limits bound the product more tightly than the tensor's one bound can.
    cipher = multiply_integers(x._with(x._cipher, bound=1), widen(factors))._cipher
    scale = checked_scale(x._scale / part.steps * steps)
    return Samples(x._with(cipher, scale=scale, bound=bound, dtype="float64"), limits)


def sum_rows(samples: Samples) -> Samples:
    """One row that is the sum of all."""
    x = samples.tensor._picked(_in_rows(samples.tensor._positions))
    what = f"the sum of {counted(len(x), 'row')}"
    require_room(len(x) * x.bound, x.public_key, what, "Encrypt with a coarser --step")
    total = x.sum(0, keepdim=True)
    if total.bound != len(x) * x.bound:  # its rows had different scales
        return Samples.of(total)
    return Samples(total, samples.limits * len(x))
