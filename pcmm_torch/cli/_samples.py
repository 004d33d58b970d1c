"""Encrypted samples whose columns have their own units and ranges: making and merging them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from .._data.sources import TITLE_BYTES, DataFile, Titles, is_safetensors, order_by_title
from .._errors import FormatError, KeyMismatchError, RangeError
from .._io.container import unpack, write_container
from .._io.files import kind_of_key
from .._io.limits import describe_integer, read_file
from .._io.plain import Dtype, Floats, Integers, first_index, peak, widen
from .._io.terminal import Progress
from .._tensor import tensor as wire
from .._tensor.arithmetic import aligned, multiply_integers, rescale
from .._tensor.key_files import Public
from .._tensor.rearrange import joined
from .._tensor.scales import checked_scale
from .._tensor.tensor import EncryptedTensor
from ._output import counted

_CHUNK_BYTES = 2**22  # of ciphertext, between reports of progress
_FLOAT_RANGE = 2**40  # past this, results in float64 would soon lose digits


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
    steps: Floats | None  # None if all are 1, for then the ciphertext holds integers
    limits: Integers
    clipped: int
    notes: list[str]


def _default_step(max_abs: float, max_bound: int) -> float:
    """The power of ten that keeps 5 digits, but no more than 1 wherever the key has the range.

    Whole numbers then stay whole, and decimals with no more digits stay exact. Past that range, 8
    digits are kept.
    """
    exponent = math.floor(math.log10(max_abs))
    return float(f"1e{min(exponent - 4, 0) if max_abs <= max_bound else exponent - 7}")


def _default_steps(source: DataFile, ranges: Sequence[float], max_bound: int) -> list[float]:
    """They follow from the ranges and the key alone. The values can only be refused."""
    steps = [_default_step(max_abs, max_bound) for max_abs in ranges]
    if not _FLOAT_RANGE < max(ranges) <= max_bound:
        return steps
    # Only a ciphertext of integers keeps every digit of such numbers, and it has no other step.
    if source.values.dtype.kind == "f":
        source.refuse_any(
            (source.values != np.rint(source.values)) & (np.array(steps) < 1),
            "a fraction, but a --max-abs past 2**40 makes every column whole. Give --step.",
        )
    return [1.0] * len(steps)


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
    source: DataFile,
    max_abs: Sequence[float],
    step: Sequence[float] | None,
    key: Public,
    *,
    clip: bool,
) -> Rounded:
    """The steps and the limits are public, so nothing in the file has a part in them."""
    ranges = _for_each_column(max_abs, "--max-abs", source)
    step_of_each = step or _default_steps(source, ranges, key._scheme.max_bound)
    steps = np.array(_for_each_column(step_of_each, "--step", source), np.float64)
    checked_scale(steps)
    limits = _limits(ranges, steps)
    whole = bool((steps == 1).all())
    if whole and source.values.dtype.kind != "f":
        counts = integers = widen(source.values)
    else:
        with np.errstate(over="ignore"):
            counts = source.values.astype(np.float64) / steps
        integers = np.rint(counts)

    notes = []
    outside = (integers > limits) | (integers < -limits)
    if outside.any() and not clip:
        index = first_index(outside)
        raise RangeError(
            f"{source.place(index)} is past its --max-abs of {ranges[index[-1]]}. Raise --max-abs, "
            "or give --clip to clamp such values."
        )
    if clipped := int(outside.sum()):
        notes.append(f"clamped {counted(clipped, 'value')} to --max-abs")
    if not step and (coarse := int(((integers != counts) & (steps >= 1)).sum())):
        notes.append(
            f"rounded {counted(coarse, 'value')} to a step of 1 or more; --step sets another"
        )
    integers = widen(np.clip(integers, -limits, limits))
    return Rounded(integers, None if whole else steps, limits, clipped, notes)


def _limits(ranges: Sequence[float], steps: Floats) -> Integers:
    """How many steps each column can hold."""
    counts = []
    for max_abs, step in zip(ranges, steps.tolist(), strict=True):
        count = max_abs if step == 1 else max_abs / step  # a large int keeps its digits
        if not 0.5 < count < math.inf:
            raise ValueError(
                f"a step of {step:g} cannot count up to {max_abs:g}. Give a --step that is some "
                "powers of ten below --max-abs."
            )
        counts.append(round(count))
    return widen(np.array(counts, object))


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


def require_summable(parts: Sequence[Samples], names: Sequence[str]) -> None:
    """Refuse a sum that would count a file twice, or add unrelated columns."""
    seen: dict[bytes, str] = {}
    for (x, *_), name in zip(parts, names, strict=True):
        start = x._scheme.encode(x._cipher[:1]).tobytes()  # random, so only a copy has the same
        if start in seen:
            raise ValueError(
                f"{name} is the same ciphertext as {seen[start]}, and would be counted twice. "
                "Give each file once."
            )
        seen[start] = name
    if pair := named_otherwise(parts, names):
        raise ValueError(
            f"the columns of {pair[0]} have other names than those of {pair[1]}, so they cannot "
            "be added. Encrypt the files with the same names in their headers."
        )


def named_otherwise(parts: Sequence[Samples], names: Sequence[str]) -> tuple[str, str] | None:
    """The first file whose columns have other names than an earlier one's, and that one."""
    titled = [(sorted(p.titles), name) for p, name in zip(parts, names, strict=True) if p.titles]
    for titles, name in titled[1:]:
        if titles != titled[0][0]:
            return name, titled[0][1]
    return None


def in_one_order(
    parts: Sequence[Samples], names: Sequence[str], titles: Titles, leader: str, notes: list[str]
) -> list[Samples]:
    """Each file's columns in the order of `titles`, or else of the first file with those names."""
    ordered, headers = [], [(titles, leader)] if titles else []
    for part, name in zip(parts, names, strict=True):
        if part.titles:
            headers.append((part.titles, name))
            order_by_title(part.titles, name, *headers[0])  # refuses names that pair up in part
            first = next(header for header in headers if set(header[0]) == set(part.titles))
            if order := order_by_title(part.titles, name, *first):
                part = part.reordered(order)
                notes.append(f"put the columns of {name} in the order that {first[1]} names them")
        ordered.append(part)
    return ordered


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
