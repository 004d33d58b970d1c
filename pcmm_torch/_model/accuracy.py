"""How close a private model comes to the float one, and the rehearsals that measure it."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from .._client.layers import Layer
from .._client.links import Link
from .._client.product import Rehearsal, ServedLayer, rehearsing
from .._errors import UnsupportedError
from .._io.extras import is_tensor
from .._io.plain import INT64_MAX, Floats, Integers
from .._io.terminal import escape
from .._plan.geometry import Array, Shape
from .._plan.kernel import float_product
from .rounding import float_weight


class Closeness:
    """Over all the calls that have been added. Outputs are arrays or tensors, nested in any way.

    Attributes:
        values: How many finite values have been expected.
    """

    def __init__(self) -> None:
        self._distances: defaultdict[object, float] = defaultdict(float)
        self._lengths: defaultdict[object, float] = defaultdict(float)
        self.values = self._labels = self._equal = 0

    def add(self, outputs: object, expected: object) -> Self:
        """The labels are the first output of integers or text, or else each row's best score.

        An output that may be scores of classes or tokens is also measured less each row's mean,
        since only their differences are acted on, and a shared offset would hide their error.
        """
        found, wanted = list(_arrays(outputs)), list(_arrays(expected))
        if [array.shape for array in found] != [array.shape for array in wanted]:
            self._distances["shapes"] = math.inf  # as when a detector finds one box more
            return self
        labels, best = [], []
        for place, (got, want) in enumerate(zip(found, wanted, strict=True)):
            if want.dtype.kind not in "fc":
                labels.append(got == want)
                self.values += want.size
                continue
            self.values += int(np.isfinite(want).sum())
            self.add_values(got, want, place)
            if want.ndim in (1, 2, 3) and want.shape[-1] > 1:
                if (differences := _centred(want, want)).any():
                    self.add_values(_centred(got, want), differences, (place, "differences"))
                if len(wanted) == 1:
                    best.append(got.argmax(-1) == want.argmax(-1))
        for equal in (labels or best)[:1]:
            self._labels, self._equal = self._labels + equal.size, self._equal + int(equal.sum())
        return self

    def add_values(self, got: Array, want: Array, output: object = None) -> Self:
        """Floats that are measured as they are, with those of the same `output`."""
        alike = (got == want) | (np.isnan(got) & np.isnan(want))
        with np.errstate(all="ignore"):
            distance = _norm(got[~alike] - want[~alike])
        self._distances[output] = math.hypot(self._distances[output], distance)
        self._lengths[output] = math.hypot(self._lengths[output], _norm(want[np.isfinite(want)]))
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


def _centred(scores: Array, expected: Array) -> Array:
    """Less each row's mean. A score that is masked with an infinity in `expected` gives zero."""
    counted = np.isfinite(expected)
    with np.errstate(all="ignore"):
        shares = np.where(counted, scores / counted.sum(-1, keepdims=True), 0)
        return np.where(counted, scores - shares.sum(-1, keepdims=True), 0)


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


class Simulation(Link):
    """A link for layers that are never encrypted. It takes no logarithms, so needs few limbs."""

    max_bound = INT64_MAX

    def __init__(self) -> None:
        super().__init__(simulate=True)


def _in_float(layer: Layer, x: Array, bias: Array | None, weight: Array) -> Floats:
    y = float_product(layer.geometry, x, weight)
    return y if bias is None else y + bias


class Replay(Rehearsal):
    """A layer runs as the one of its name in `substitutes`, or else with nothing rounded.

    Attributes:
        columns: For each layer that has run, how many rows or patches it has been given.
    """

    def __init__(self) -> None:
        self.substitutes: Mapping[str, Layer] = {}
        self.columns: dict[str, int] = {}
        self._weights: dict[Layer, Array] = {}

    def __call__(self, layer: Layer, x: Array, bias: Array | None, exact: bool) -> Array:
        self.columns[layer.name] = self.columns.get(layer.name, 0) + layer.geometry.columns(x.shape)
        if layer.name in self.substitutes:
            return super().__call__(self.substitutes[layer.name], x, bias, exact)
        if layer not in self._weights:
            weight = float_weight(layer)
            assert weight is not None  # only a loaded bundle has none
            self._weights[layer] = weight if weight.size < 2**20 else weight.astype(np.float32)
        return _in_float(layer, x, bias, self._weights[layer])


@dataclasses.dataclass
class Use:
    """All that one layer was asked for in the pass. `closeness` is None if it cannot be known."""

    shape: Shape = ()
    requests: list[tuple[Shape, int]] = dataclasses.field(default_factory=list)
    closeness: Closeness | None = None


class Trial(Rehearsal):
    """A model's run on samples, simulated, with each product's size and its distance from float.

    Attributes:
        closeness: That of the model's own outputs, unless the float weights are unknown.
        unknown: The operators that ran in the clear and whose work could not be counted.
    """

    def __init__(self) -> None:
        self.uses: defaultdict[Layer, Use] = defaultdict(Use)
        self.encrypted_macs = self.plain_macs = 0
        self.unknown: set[str] = set()
        self.closeness: Closeness | None = None

    @classmethod
    def of(cls, layers: Sequence[Layer], run: Callable[[], object]) -> Self:
        """`run` calls the model that has these `layers`, and gives its outputs."""
        with rehearsing(trial := cls()):
            outputs = run()
        if all(layer.residual is not None for layer in layers):
            with rehearsing(Replay()):
                trial.closeness = Closeness().add(outputs, run())
        return trial

    def __call__(self, layer: Layer, x: Array, bias: Array | None, exact: bool) -> Array:
        if layer.kernel is None:
            raise UnsupportedError(
                f"summary simulates the model, but only the evaluator has the weights of layer "
                f"'{escape(layer.name)}'. Run it on the converted model, or on one loaded from a "
                "folder with both halves."
            )

        def product(served: ServedLayer, integers: Integers, bound: int) -> Integers:
            use.requests.append((integers.shape, bound))
            return layer.link.simulated(served, integers, bound)

        use = self.uses[layer]
        use.shape = use.shape or x.shape
        self.encrypted_macs += layer.geometry.work(x.shape)
        y = layer.through(product, x, bias, exact)
        if (weight := float_weight(layer)) is not None:
            expected = _in_float(layer, x, bias, weight)
            use.closeness = (use.closeness or Closeness()).add_values(y, expected)
        return y

    def count_plain(self, macs: int) -> None:
        self.plain_macs += macs

    def count_encrypted(self, macs: int) -> None:
        self.encrypted_macs += macs

    def count_unknown(self, kind: str) -> None:
        self.unknown.add(kind)
