"""The search for the cheapest bits that keep a model's outputs within a tolerance.

Rounding errors are nearly independent, and each halves with a bit. So a run with only some weights
or inputs rounded tells what they add to the squared error at any bits. From that comes an order in
which to hand out bits, the best value for the cost first, and runs with all the layers rounded find
how far down that order to go. A small model can then afford to try giving each back.

What that finds has been picked for its luck on these samples. So every width then gets one bit
more, which rounds anew and leaves room for other inputs.
"""

import bisect
import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._client.layers import Layer
from .._client.product import rehearsing
from .._client.splitting import cheapest_split
from .._elgamal.points import MAX_BOUND
from .._errors import RangeError
from .._io.terminal import ProgressBar
from .._plan.quantize import largest_integer
from .accuracy import Closeness, Replay, Simulation
from .balancing import Balance
from .draft import Draft, Rounding
from .rounding import Options, choose_roundings, round_layer, round_layers
from .selection import MOST_BITS

_WEIGHTS, _INPUTS = MOST_BITS
_MARGIN = 0.7  # of the tolerance, which the bits must meet on the samples themselves
_PROBE_BITS = 8
_LEAST_SHARE = 4.0**-6  # of the largest squared error: a probe may miss what fewer bits would show
_WORTH_A_RUN = 0.003  # of the whole cost. An input's bits are often all but free

# The runs that are not strictly needed share this many multiply-accumulates, about half a minute's.
_BUDGET = 8e10
_A_CALL = 2e6
_A_WEIGHT = 20
_MOST_RUNS = 300


class Knob(NamedTuple):
    """The bits of a layer's weights or of its input, as the name of that option says."""

    layer: str
    option: str

    @property
    def most(self) -> int:
        return MOST_BITS[self.option]


Setting = dict[Knob, int]


def cheapest_bits(
    draft: Draft[Any], run: Callable[[Any], object], tolerance: float, balance: Balance
) -> dict[str, dict[str, int]]:
    """The options `weight_bits` and `activation_bits`. `run` calls a private model on samples.

    They lack the layers that did not run, and all that the model has rounded itself.
    """
    with ProgressBar("Choosing bits") as bar:
        search = _Search(draft, run, balance, bar)
        steps = list(search.order(search.sensitivities()))

        def after(count: int) -> Setting:
            return dict.fromkeys(search.knobs, 2) | dict(steps[:count])

        enough = bisect.bisect_left(
            range(len(steps)), True, key=lambda count: search.error(after(count)) <= tolerance
        )
        setting = after(enough)
        if enough < len(steps):
            setting = search.thinned(setting, tolerance)
        while True:
            setting = {knob: min(bits + 1, knob.most) for knob, bits in setting.items()}
            error = search.error(setting)
            if error <= tolerance * _MARGIN or all(b == knob.most for knob, b in setting.items()):
                break
    if error > tolerance:
        raise RangeError(
            f"no bits keep the outputs within a tolerance of {tolerance:g}: with "
            f"{' and '.join(map(str, MOST_BITS.values()))} bits, the most there are, the "
            f"error is {error:.2g}. Raise the tolerance, or check that the model gives the "
            "same outputs each time and that they are not all zero."
        )
    return {
        option: {knob.layer: bits for knob, bits in setting.items() if knob.option == option}
        for option in MOST_BITS
    }


class _Search:
    """The model is bound once. Other bits take its layers' places in a `Replay`."""

    def __init__(
        self, draft: Draft[Any], run: Callable[[Any], object], balance: Balance, bar: ProgressBar
    ) -> None:
        options = Options(balance=balance)
        self._private = draft.bind(round_layers(draft, options, Simulation()))
        self._layers = {layer.name: layer for layer in draft.layers}
        usual = choose_roundings(draft.layers, draft.left_out, options)
        self._usual = dict(zip(self._layers, usual, strict=True))
        self._run, self._bar, self._replay = run, bar, Replay()
        self._rounded: dict[str, Layer] = {}
        self._gains: dict[str, float] = {}
        with rehearsing(self._replay):
            self._expected = run(self._private)
        if not Closeness().add(self._expected, self._expected).values:
            raise ValueError(
                "the model gave no values to compare on these samples. Give it at least one "
                "sample, and have it return tensors, alone or in tuples, lists or dictionaries."
            )
        self._columns = dict(self._replay.columns)
        ran = [self._layers[name] for name in self._columns]
        self.knobs = [Knob(layer.name, _WEIGHTS) for layer in ran if layer.quantized is None]
        self.knobs += [Knob(layer.name, _INPUTS) for layer in ran if not layer.exact]
        work = sum(
            math.prod(layer.geometry.weight_shape) * (self._columns[layer.name] + _A_WEIGHT)
            + _A_CALL
            for layer in ran
        )
        self._runs, self._spare = 1, min(int(_BUDGET / max(work, 1)), _MOST_RUNS)

    def error(self, setting: Setting) -> float:
        """With the layers that `setting` names rounded, and the others in float."""
        names = {knob.layer for knob in setting}
        self._replay.substitutes = {name: self._layer(name, setting) for name in names}
        with rehearsing(self._replay):
            error = Closeness().add(self._run(self._private), self._expected).error
        self._runs += 1
        self._bar(self._runs, max(self._spare + 12, self._runs))
        return error

    def _bits(self, name: str, setting: Setting) -> tuple[int, int]:
        """A knob that `setting` lacks has the most bits. What has no knob keeps its own."""
        layer, usual = self._layers[name], self._usual[name]
        weights, inputs = (setting.get(Knob(name, key), most) for key, most in MOST_BITS.items())
        return (
            weights if layer.quantized is None else usual.weight_bits,
            usual.activation_bits if layer.exact else inputs,
        )

    def _layer(self, name: str, setting: Setting) -> Layer:
        known, bits = self._rounded.get(name), self._bits(name, setting)
        if known is None or (known.weight_bits, known.activation_bits) != bits:
            rounding = Rounding(*bits, self._usual[name].balance)
            self._rounded[name] = round_layer(self._layers[name], rounding, "auto", Simulation())
        return self._rounded[name]

    def sensitivities(self) -> dict[Knob, float]:
        """What each knob adds to the squared error. Neighbours share a run if runs are dear."""
        weights, inputs = ([knob for knob in self.knobs if knob.option == o] for o in MOST_BITS)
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
            least = _WORTH_A_RUN * sum(self._cost(name, setting) for name in self._columns)
            for knob in self.knobs:
                fewer = setting | {knob: setting[knob] - step}
                if self._runs > self._spare:
                    return setting
                if fewer[knob] < 2:
                    continue
                if knob.option == _INPUTS and self._extra_cost(fewer, knob, step) < least:
                    continue
                if self.error(fewer) <= tolerance:
                    setting = fewer
        return setting

    def _extra_cost(self, setting: Setting, knob: Knob, bits: int) -> float:
        before = self._cost(knob.layer, setting)
        after = self._cost(knob.layer, setting | {knob: setting[knob] + bits})
        return max(after - before, before * 1e-6)

    def _cost(self, name: str, setting: Setting) -> float:
        if name not in self._gains:
            probe = self._layer(name, {Knob(name, option): _PROBE_BITS for option in MOST_BITS})
            self._gains[name] = probe.gain / largest_integer(probe.weight_bits)
        weight_bits, activation_bits = self._bits(name, setting)
        bound = largest_integer(activation_bits)
        result = round(self._gains[name] * largest_integer(weight_bits)) * bound
        split = cheapest_split(self._layers[name].geometry, weight_bits, result, bound, MAX_BOUND)
        return split.cost * self._columns[name]


def _groups(knobs: Sequence[Knob], most: int) -> list[Sequence[Knob]]:
    parts = np.array_split(np.arange(len(knobs)), max(min(most, len(knobs)), 1))
    return [[knobs[index] for index in part] for part in parts if len(part)]
