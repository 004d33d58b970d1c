"""How close a private model's outputs are to the float model's."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from .._io.extras import is_tensor
from .._plan.geometry import Array


class Closeness:
    """Over all the calls that have been added. Outputs are arrays or tensors, nested in any way.

    Attributes:
        values: How many finite values have been expected.
    """

    def __init__(self) -> None:
        self._distances: defaultdict[int, float] = defaultdict(float)
        self._lengths: defaultdict[int, float] = defaultdict(float)
        self.values = self._labels = self._equal = 0

    def add(self, outputs: object, expected: object) -> Self:
        """The labels are the first output of integers or text, or else each row's best score."""
        found, wanted = list(_arrays(outputs)), list(_arrays(expected))
        if [array.shape for array in found] != [array.shape for array in wanted]:
            self._distances[-1] = math.inf  # as when a detector finds one box more
            return self
        labels, best = [], []
        for place, (got, want) in enumerate(zip(found, wanted, strict=True)):
            if want.dtype.kind not in "fc":
                labels.append(got == want)
                self.values += want.size
                continue
            alike = (got == want) | (np.isnan(got) & np.isnan(want))
            with np.errstate(all="ignore"):
                distance = _norm(got[~alike] - want[~alike])
            self._distances[place] = math.hypot(self._distances[place], distance)
            self.values += len(finite := want[np.isfinite(want)])
            self._lengths[place] = math.hypot(self._lengths[place], _norm(finite))
            if len(wanted) == 1 and want.ndim in (1, 2) and want.shape[-1] > 1:
                best.append(got.argmax(-1) == want.argmax(-1))
        for equal in (labels or best)[:1]:
            self._labels, self._equal = self._labels + equal.size, self._equal + int(equal.sum())
        return self

    @property
    def error(self) -> float:
        """The relative L2 distance of the worst output, or the share of labels that differ if the
        model gives nothing else. It is infinite where the outputs cannot be compared.
        """
        if not self._distances:
            return 1 - self._equal / self._labels if self._labels else 0.0
        return max(
            distance and (distance / self._lengths[place] if self._lengths[place] else math.inf)
            for place, distance in self._distances.items()
        )

    @property
    def equal_labels(self) -> float | None:
        """Their share, or None for outputs that cannot be a classifier's."""
        return self._equal / self._labels if self._labels else None


def _norm(values: Array) -> float:
    """With no overflow on the way. It is infinite if a value is NaN."""
    largest = float(np.abs(values).max(initial=0))
    if not 0 < largest < math.inf:
        return largest and math.inf
    return largest * float(np.linalg.norm(values / largest))


def _arrays(value: Any) -> Iterator[Array]:
    """Floats come as float64. What is neither an array nor a plain container is left out."""
    if is_tensor(value):
        value = (value.double() if value.is_floating_point() else value).numpy(force=True)
    if isinstance(value, np.ndarray | np.generic | int | float):
        array = np.asarray(value)
        yield array.astype(np.float64, copy=False) if array.dtype.kind == "f" else array
    elif isinstance(value, Mapping):
        yield from _arrays(list(value.values()))
    elif dataclasses.is_dataclass(value):
        yield from _arrays(vars(value))
    elif isinstance(value, list | tuple):
        if value and all(isinstance(item, str) for item in value):
            yield np.array(value, object)
        else:
            yield from (array for item in value for array in _arrays(item))
