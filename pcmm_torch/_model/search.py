"""`choose_bits`: the search for the cheapest bits that keep a model's outputs within a tolerance.

Rounding errors are nearly independent, and each halves with a bit. So a run with only some weights
or inputs rounded tells what they add to the squared error at any bits. From that comes an order in
which to hand out bits, the best value for the cost first, and runs with all the layers rounded find
how far down that order to go. A small model can then afford to try giving each back.

An ONNX model needs no torch for this.
"""

import bisect
import contextlib
import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np

from .._client.layers import ClientLayer
from .._client.links import Link
from .._client.product import Rehearsal, rehearsing
from .._client.splitting import cheapest_split
from .._elgamal.points import MAX_BOUND
from .._errors import RangeError
from .._io.extras import is_onnx, is_tensor, loaded_torch
from .._io.terminal import ProgressBar
from .._plan.quantize import largest_integer
from .accuracy import Closeness, Counting, Pair, Replay
from .balancing import Balance
from .selection import MOST_BITS, Only

OPTIONS = tuple(MOST_BITS)
_FINEST: Pair = MOST_BITS["weight_bits"], MOST_BITS["activation_bits"]
_PROBE_BITS = 8
_LEAST_SHARE = 4.0**-6  # of the largest squared error: a probe may miss what fewer bits would show
_WORTH_A_RUN = 0.003  # of the whole cost. An input's bits are often all but free

# The runs that are not strictly needed share this many multiply-accumulates, about half a minute's.
_BUDGET = 8e10
_A_CALL = 2e6
_A_WEIGHT = 20
_MOST_RUNS = 300


class Knob(NamedTuple):
    """The bits of a layer's weights (side 0) or of its input (side 1)."""

    layer: ClientLayer
    side: int

    @property
    def most(self) -> int:
        return _FINEST[self.side]


Setting = dict[Knob, int]


def cheapest_bits(measure: Callable[[], float], tolerance: float) -> Setting:
    """`measure` runs a simulated model on samples, and gives its error.

    The result has the most bits there are if none are enough. It lacks the layers that did not run,
    and all that the model has rounded itself.
    """
    with ProgressBar("Choosing bits") as bar:
        search = _Search(measure, bar)
        steps = list(search.order(search.sensitivities()))

        def after(count: int) -> Setting:
            return dict.fromkeys(search.knobs, 2) | dict(steps[:count])

        enough = bisect.bisect_left(
            range(len(steps)), True, key=lambda count: search.error(after(count)) <= tolerance
        )
        return after(enough) if enough == len(steps) else search.thinned(after(enough), tolerance)


class _Search:
    def __init__(self, measure: Callable[[], float], bar: ProgressBar) -> None:
        self._measure, self._bar, self._replay = measure, bar, Replay()
        self._runs, self._spare = 0, _MOST_RUNS
        self.error({})
        self._columns, self._gains = dict(self._replay.columns), dict[ClientLayer, float]()
        self.knobs = [Knob(layer, 0) for layer in self._columns if not _has_own_integers(layer)]
        self.knobs += [Knob(layer, 1) for layer in self._columns if layer not in self._replay.exact]
        work = sum(
            math.prod(layer.geometry.weight_shape) * (columns + _A_WEIGHT) + _A_CALL
            for layer, columns in self._columns.items()
        )
        self._spare = min(int(_BUDGET / max(work, 1)), _MOST_RUNS)

    def error(self, setting: Setting) -> float:
        """With the layers that `setting` names rounded, and the others in float."""
        self._replay.bits = {knob.layer: _pair(knob.layer, setting) for knob in setting}
        with rehearsing(self._replay):
            error = self._measure()
        self._runs += 1
        self._bar(self._runs, max(self._spare + 12, self._runs))
        return error

    def sensitivities(self) -> dict[Knob, float]:
        """What each knob adds to the squared error. Neighbours share a run if runs are dear."""
        weights, inputs = ([knob for knob in self.knobs if knob.side == side] for side in (0, 1))
        for_inputs = max(self._spare - len(weights), self._spare // 5, 1)
        shares: dict[Knob, float] = {}
        for group in (*_groups(weights, self._spare - for_inputs), *_groups(inputs, for_inputs)):
            error = min(self.error(dict.fromkeys(group, _PROBE_BITS)), 10)
            shares |= dict.fromkeys(group, error**2 / len(group))
        least = max(shares.values(), default=0) * _LEAST_SHARE or 1
        return {knob: max(share, least) for knob, share in shares.items()}

    def order(self, sensitivities: dict[Knob, float]) -> Iterator[tuple[Knob, int]]:
        """Each knob at each of its bits past 2, by the error that this saves for what it costs."""
        setting = dict.fromkeys(self.knobs, 2)

        def entry(index: int) -> tuple[float, int]:
            knob = self.knobs[index]
            saved = sensitivities[knob] / largest_integer(setting[knob]) ** 2
            return self._extra_cost(setting, knob, 1) / saved, index

        heap = sorted(map(entry, range(len(self.knobs))))
        while heap:
            _, index = heapq.heappop(heap)
            if heap and (now := entry(index)) > heap[0]:  # the layer's other knob has moved since
                heapq.heappush(heap, now)
                continue
            setting[knob := self.knobs[index]] += 1
            yield knob, setting[knob]
            if setting[knob] < knob.most:
                heapq.heappush(heap, entry(index))

    def thinned(self, setting: Setting, tolerance: float) -> Setting:
        """Where the error is not linear, as behind a logarithm, the order can be far out."""
        for step in (8, 4, 2, 1, 1):
            least = _WORTH_A_RUN * sum(self._cost(layer, setting) for layer in self._columns)
            for knob in self.knobs:
                fewer = setting | {knob: setting[knob] - step}
                if self._runs > self._spare:
                    return setting
                if fewer[knob] < 2 or (knob.side and self._extra_cost(fewer, knob, step) < least):
                    continue
                if self.error(fewer) <= tolerance:
                    setting = fewer
        return setting

    def _extra_cost(self, setting: Setting, knob: Knob, bits: int) -> float:
        before = self._cost(knob.layer, setting)
        after = self._cost(knob.layer, setting | {knob: setting[knob] + bits})
        return max(after - before, before * 1e-6)

    def _cost(self, layer: ClientLayer, setting: Setting) -> float:
        if layer not in self._gains:
            gain = self._replay.rounded(layer, (_PROBE_BITS, _PROBE_BITS)).gain
            self._gains[layer] = gain / largest_integer(_PROBE_BITS)
        weight_bits = setting.get(Knob(layer, 0), layer.weight_bits)
        bound = largest_integer(setting.get(Knob(layer, 1), layer.activation_bits))
        result = round(self._gains[layer] * largest_integer(weight_bits)) * bound
        split = cheapest_split(layer.geometry, weight_bits, result, bound, MAX_BOUND)
        return split.cost * self._columns[layer]


def _has_own_integers(layer: ClientLayer) -> bool:
    return layer.link.residuals[layer.name].dtype.kind == "i"


def _pair(layer: ClientLayer, setting: Setting) -> Pair:
    return setting.get(Knob(layer, 0), _FINEST[0]), setting.get(Knob(layer, 1), _FINEST[1])


def _groups(knobs: Sequence[Knob], most: int) -> list[Sequence[Knob]]:
    parts = np.array_split(np.arange(len(knobs)), max(min(most, len(knobs)), 1))
    return [[knobs[index] for index in part] for part in parts if len(part)]


Forward = Callable[..., Any]
Arguments = tuple[Sequence[Any], Mapping[str, Any]]
"""The arguments of one forward pass, in order and by name."""

_MARGIN = 0.95  # the search rounds a copy of the weights, which is not quite the model's


class Trial:
    """`simulated(**options)` gives the private model for `convert`'s bits and `balance`."""

    def __init__(
        self, reference: Forward, simulated: Callable[..., Forward], calls: Iterable[Arguments]
    ) -> None:
        self._simulated, self._calls = simulated, list(calls)
        self._expected = [_run(reference, call) for call in self._calls]
        if not Closeness().add(self._expected, self._expected).values:
            raise ValueError(
                "the model gave no values to compare on these samples. Give it at least one "
                "sample, and have it return tensors, alone or in tuples, lists or dictionaries."
            )

    @classmethod
    def of_onnx(cls, model: Any, calls: Iterable[Arguments], only: Only, exclude: Only) -> Self:
        from .._onnx.export.draft import Draft, float_graph

        draft = Draft.of(model, only, exclude)
        return cls(float_graph(model), lambda **o: draft.private(Link(simulate=True), **o), calls)

    @classmethod
    def of_module(cls, model: Any, calls: Iterable[Arguments], only: Only, exclude: Only) -> Self:
        from .._torch.cloning import replicate
        from .._torch.conversion import convert
        from .._torch.surgery import float_model

        def simulated(**options: Any) -> Any:
            return convert(model, only=only, exclude=exclude, simulate=True, **options)

        return cls(replicate(float_model(model)), simulated, calls)

    def _compared(self, private: Forward) -> Closeness:
        closeness = Closeness()
        for call, expected in zip(self._calls, self._expected, strict=True):
            closeness.add(_run(private, call), expected)
        return closeness

    def check(self, **options: Any) -> tuple[Closeness, dict[str, float]]:
        """Of the outputs, and the error of each layer that ran, on the input that it was given."""
        with rehearsing(counting := Counting()):
            outputs = self._compared(self._simulated(**options))
        uses = counting.uses.items()
        return outputs, {layer.name: use.closeness.error for layer, use in uses if use.closeness}

    def choose(self, tolerance: float, balance: Balance) -> dict[str, dict[str, int]]:
        """The options `weight_bits` and `activation_bits`, checked on the model that they give."""
        private = self._simulated(balance=balance)
        setting = cheapest_bits(lambda: self._compared(private).error, tolerance * _MARGIN)
        while True:
            options = _as_options(setting)
            with rehearsing(Rehearsal()):
                error = self._compared(self._simulated(balance=balance, **options)).error
            if error <= tolerance:
                return options
            if all(bits == knob.most for knob, bits in setting.items()):
                raise RangeError(
                    f"no bits keep the outputs within a tolerance of {tolerance:g}: with "
                    f"{' and '.join(map(str, MOST_BITS.values()))} bits, the most there are, the "
                    f"error is {error:.2g}. Raise the tolerance, or check that the model gives the "
                    "same outputs each time and that they are not all zero."
                )
            setting = {knob: min(bits + 1, knob.most) for knob, bits in setting.items()}


def _run(model: Forward, call: Arguments) -> Any:
    """On copies of the tensors, which a model may change in place."""

    def fresh(value: Any) -> Any:
        return value.clone() if is_tensor(value) else value

    return model(*map(fresh, call[0]), **{name: fresh(value) for name, value in call[1].items()})


def _as_options(setting: Setting) -> dict[str, dict[str, int]]:
    return {
        option: {knob.layer.name: bits for knob, bits in setting.items() if knob.side == side}
        for side, option in enumerate(OPTIONS)
    }


def choose_bits(
    model: Any,
    /,
    *inputs: Any,
    tolerance: float = 0.01,
    balance: Balance = "auto",
    only: Only = None,
    exclude: Only = None,
    **kwargs: Any,
) -> dict[str, Any]:
    """The cheapest bits found that keep `model(*inputs, **kwargs)` within `tolerance`.

    The result is keywords for `convert` or `export`. Nothing is encrypted. The inputs should be
    typical, and hold the hard cases: the bits are checked on them alone.

    Args:
        model: A float `nn.Module`, or an ONNX model or the path of one.
        tolerance: The most that any output may differ from the float model's, as a relative L2
            distance. If no bits reach it, that is a `RangeError`.
        balance, only, exclude: As in `convert`. Those that are given are in the result too.
    """
    if isinstance(tolerance, bool) or not isinstance(tolerance, Real):
        raise TypeError(f"tolerance must be a number, not {tolerance!r}.")
    if not 0 < tolerance < math.inf:
        raise ValueError(f"tolerance must be above 0, such as 0.01 for 1%, not {tolerance!r}.")
    if not inputs and not kwargs:
        raise TypeError("choose_bits needs samples: give it the arguments of one forward pass.")
    only, exclude = (list(rule) if isinstance(rule, Iterator) else rule for rule in (only, exclude))
    make = Trial.of_onnx if is_onnx(model) else Trial.of_module
    with torch.no_grad() if (torch := loaded_torch()) else contextlib.nullcontext():
        bits = make(model, [(inputs, kwargs)], only, exclude).choose(float(tolerance), balance)
    given = {"only": only, "exclude": exclude, "balance": None if balance == "auto" else balance}
    return {**bits, **{name: value for name, value in given.items() if value is not None}}
