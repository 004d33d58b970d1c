"""The key holder's side of one layer, which needs no weights: batch, round, ask and rescale.

A client half holds these arrays for each layer:

| Kind | Content |
|---|---|
| scales | Each output's weight scale |
| balance | Each input feature's factor |
| limbs | The count and the bits of the weights' limbs, the count of the input's, and its bound |
| automatic | Present if nobody set the layer's bits, so that a drowned result is an error |
| bias | What a graph adds to each output, which the estimate of noise must see |
| noise | The share of the usual rounding noise that the layer has |
| regrouped | Present if the weights were quantized by groups, and have been rounded again |
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from .._bundle.manifest import LayerFacts, Manifest
from .._errors import FormatError, RangeError
from .._io.limits import check_shape
from .._io.plain import Floats, Integers
from .._io.record import REMEDY
from .._io.terminal import escape
from .._pickles import pickled
from .._plan.geometry import Array, ConvGeometry, Geometry
from .._plan.kernel import Kernel, float_product
from .._plan.quantize import WHOLE, Limbs, join_products
from .forward import forward_pass
from .links import Link
from .noise import Noise, raise_afterwards, warn_afterwards
from .product import Product, ServedLayer, rehearsal
from .splitting import cheapest_split


def outputs_reached(geometry: Geometry, marked: Array) -> Array:
    """A mask of the output for a batch: whether each value depends on a `marked` input."""
    if not isinstance(geometry, ConvGeometry):
        return np.broadcast_to(marked.any(1, keepdims=True), geometry.output_shape(marked.shape))
    groups = geometry.groups
    by_group = marked.reshape(len(marked), groups, -1, *marked.shape[2:]).any(2)
    slim = dataclasses.replace(geometry, in_channels=groups, out_channels=groups)
    reached = float_product(slim, np.asarray(by_group, float), np.ones(slim.weight_shape)) > 0
    return reached.repeat(geometry.out_channels // groups, 1)


_WIDEST = 48  # bits in all the limbs of an integer, which itself has at most 33


def _stored_fields(facts: LayerFacts, arrays: Mapping[str, Array], link: Link) -> dict[str, Any]:
    served, subject = facts.geometry, f"layer '{escape(facts.name, limit=200)}'"

    def stored(kind: str, dtype: str, *shape: int) -> Array:
        array = arrays.get(kind, np.empty(0))
        if array.dtype != dtype or array.shape != shape or not np.isfinite(array).all():
            raise FormatError(
                f"the client half's {kind} for {subject} are not "
                f"{' × '.join(map(str, shape))} finite {dtype} values. {REMEDY}"
            )
        return array

    names = ("name", "gain", "weight_bits", "activation_bits")
    fields = {name: getattr(facts, name) for name in names}
    weights, bound = WHOLE, facts.input_bound
    if "limbs" in arrays:
        *numbers, count, bound = stored("limbs", "int64", 4).tolist()
        weights, inputs = Limbs(*numbers), Limbs.of(bound, count)
        if not (count > 0 and 0 < bound <= 2**32 and _fit(facts, weights, inputs, bound)):
            raise FormatError(f"the client half's limbs do not fit {subject}. {REMEDY}")
    else:  # inputs can be split with no word to the server, and to the same result
        bounds = facts.output_bound, bound, link.max_bound
        inputs = cheapest_split(served, facts.weight_bits, *bounds, weights_too=False).inputs
    geometry = weights.narrowed(served)
    fields |= {"geometry": geometry, "input_bound": bound, "regrouped": "regrouped" in arrays}
    fields |= {"weight_limbs": weights, "input_limbs": inputs}
    if "balance" in arrays:
        fields["balance"] = stored("balance", "float64", served.input_features)
    if "bias" in arrays:
        fields["later_bias"] = stored("bias", "float64", geometry.output_features)
    fields["automatic"] = "automatic" in arrays
    if "noise" in arrays:
        fields["noise_share"] = stored("noise", "float64", 1).item()
    return fields | {"scale": stored("scales", "float64", geometry.output_features)}


def _fit(facts: LayerFacts, weights: Limbs, inputs: Limbs, bound: int) -> bool:
    in_a_group = facts.geometry.output_features // facts.geometry.groups
    split = (limbs for limbs in (weights, inputs) if limbs != WHOLE)
    return (
        all(min(limbs) > 1 and math.prod(limbs) <= _WIDEST for limbs in split)
        and in_a_group % weights.count == 0
        and inputs.bound(bound) == facts.input_bound
    )


REQUEST_VALUES = 2**20
"""The most ciphertexts in a request or its reply, unless one sample alone has more."""

_Multiply = Callable[[Integers], Array]


@pickled
@dataclass(frozen=True, eq=False)
class Layer(ServedLayer):
    """A layer whose integer weights are behind `link`.

    `scale` holds each output's weight scale. Its inputs are integers within ±`input_bound`.
    `geometry` is the model's, but `gain` is that of the weights' limbs, which the server holds.
    """

    scale: Floats = field(repr=False)
    weight_bits: int
    activation_bits: int
    input_bound: int
    link: Link = field(repr=False)
    _: KW_ONLY
    balance: Floats | None = field(default=None, repr=False)
    """What each input feature is multiplied by before it is rounded."""
    weight_limbs: Limbs = WHOLE
    input_limbs: Limbs = WHOLE
    regrouped: bool = False
    """Whether the weights were quantized by groups, and have been rounded again by outputs."""
    noise_share: float = 1.0
    """Of the usual variance of rounding. It is less where many weights are exact."""
    automatic: bool = False
    """Whether nobody has set its bits, so that a drowned result is an error."""
    is_first: bool = False
    """Whether it is the first of its model, and so may meet raw inputs."""
    later_bias: Floats | None = field(default=None, repr=False)
    """What a graph adds to each output afterwards. Noise is judged against the sum."""
    residual: Array | None = field(default=None, repr=False)
    """What rounding took from each weight. A bundle does not keep it."""
    exposed_as: str | None = None
    """A tensor of the client's that is known to show the weights."""
    facts: LayerFacts | None = field(default=None, repr=False)
    """What the manifest says of a layer that was loaded from a bundle."""

    def __post_init__(self) -> None:
        if (bound := self.gain * self.request_bound) > self.link.max_bound:
            excess = math.ceil(math.log2(bound / self.link.max_bound))
            raise RangeError(
                f"layer '{escape(self.name)}' could give integers up to {bound}, and the key "
                f"decrypts up to {self.link.max_bound}. Lower its weight_bits ({self.weight_bits}) "
                f"and activation_bits ({self.activation_bits}) by {excess} in all."
            )

    @classmethod
    def all_of(
        cls, manifest: Manifest, arrays: Mapping[str, Mapping[str, Array]], link: Link
    ) -> list[Self]:
        """A bundle's layers, from its manifest and each one's arrays in the client half."""
        return [
            cls(
                link=link,
                facts=facts,
                is_first=index == 0,
                exposed_as=manifest.exposed.get(name),
                **_stored_fields(facts, arrays[name], link),
            )
            for index, (name, facts) in enumerate(manifest.layers.items())
        ]

    def arrays(self) -> dict[str, Array]:
        """Those that the client half holds."""
        arrays: dict[str, Array] = {"scales": self.scale}
        if self.balance is not None:
            arrays["balance"] = self.balance
        if (self.weight_limbs, self.input_limbs) != (WHOLE, WHOLE):
            numbers = [*self.weight_limbs, self.input_limbs.count, self.input_bound]
            arrays["limbs"] = np.array(numbers, np.int64)
        if self.noise_share != 1:
            arrays["noise"] = np.array([self.noise_share], np.float64)
        if self.automatic:
            arrays["automatic"] = np.ones(1, np.uint8)
        if self.later_bias is not None:
            arrays["bias"] = self.later_bias
        if self.regrouped:
            arrays["regrouped"] = np.ones(1, np.uint8)
        return arrays

    @property
    def kernel(self) -> Kernel | None:
        """The integer weights, unless only an evaluator has them."""
        return self.link.kernels.get(self.name)

    @functools.cached_property
    def request_bound(self) -> int:
        return self.input_limbs.bound(self.input_bound)

    @property
    def served(self) -> ServedLayer:
        """The layer as the server knows it, with an output for each limb of the weights."""
        return self if self.weight_limbs.count == 1 else self._widened

    @functools.cached_property
    def _widened(self) -> ServedLayer:
        geometry = self.weight_limbs.widened(self.geometry)
        return ServedLayer(self.name, geometry, self.gain)

    @functools.cached_property
    def _steps(self) -> Floats:
        return self.scale.reshape(self.geometry.channel_shape) / self.input_bound

    @functools.cached_property
    def _noise(self) -> Noise:
        bits = self.weight_bits, self.activation_bits
        return Noise(
            self.geometry,
            self.scale,
            bits,
            self.input_bound,
            self.noise_share,
            self.automatic,
            self.is_first,
        )

    def __getstate__(self) -> dict[str, Any]:
        """The fields alone. What the layer has tallied of its inputs stays in memory."""
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}

    def __call__(self, x: Array, bias: Array | None = None, dtype: DTypeLike = np.float64) -> Array:
        """The layer's output for real numbers, which are rounded sample by sample."""
        return self._batched(None, x, bias, False, dtype)

    def exact(self, x: Array) -> Floats:
        """The same for an input that holds whole numbers already, and is encrypted as it is."""
        return self._batched(None, x, None, True, np.float64)

    def through(self, product: Product, x: Array, bias: Array | None, exact: bool) -> Floats:
        """Either of those by a given product, as a rehearsal needs."""
        return self._batched(product, x, bias, exact, np.float64)

    def _batched(
        self, given: Product | None, x: Array, bias: Array | None, exact: bool, dtype: DTypeLike
    ) -> Array:
        """The samples of `x` go few enough at a time to keep memory in bounds."""
        try:
            shape = self.geometry.output_shape(x.shape)
        except ValueError as error:
            raise ValueError(f"layer '{escape(self.name)}': {error}") from None
        self.geometry.check_growth(x.shape, self.name)
        y = np.empty(shape, dtype)
        if not y.size:
            return y
        dims, served, limbs = self.geometry.sample_dims, self.served, self.input_limbs.count
        samples, results = x.reshape(-1, *x.shape[-dims:]), y.reshape(-1, *y.shape[-dims:])
        if bias is not None:
            bias = bias.reshape(self.geometry.channel_shape)
        if given is None and (other := rehearsal.get()) is not None:
            with np.errstate(all="ignore"):
                y[...] = other(self, x, bias, exact)
            return y
        values = max(x.size, y.size * self.weight_limbs.count) // len(samples)
        if values > REQUEST_VALUES and not (given or self.link.simulate):
            check_shape((values,), "one sample, flat,")
        most, total = max(REQUEST_VALUES // values, 1), len(samples) * limbs

        def multiply(integers: Integers) -> Array:
            whole = limbs == 1 and served is self
            columns = integers if whole else self.input_limbs.split(integers)
            replies: list[Integers] = []

            def ask(part: slice) -> None:
                done = first * limbs
                progress.begin(self.name, (done + part.start) / total, (done + part.stop) / total)
                replies.append(product(served, columns[part], self.request_bound))

            self.link.in_requests(served, columns.shape, most, ask)
            parts = replies[0] if len(replies) == 1 else np.concatenate(replies)
            return parts if whole else join_products(parts, self.input_limbs, self.weight_limbs)

        is_loaded = self.facts is not None
        with forward_pass(1, must_end=is_loaded) as progress, np.errstate(all="ignore"):
            progress.admit(self, x.shape)
            drowned = np.zeros(len(samples), bool)
            product = given or self.link.product_for(served, (total, *samples.shape[1:]))
            for first in range(0, len(samples), step := max(most // limbs, 1)):
                part = slice(first, first + step)
                floats = samples[part].astype(np.float64)
                if exact:
                    results[part] = self._unrounded(multiply, floats)
                else:
                    results[part], drowned[part] = self._rounded(multiply, floats, bias)
            progress(1, 1)
            if drowned.any() and self.automatic:
                by_row = drowned.reshape(len(x) if x.ndim > dims else 1, -1)
                raise_afterwards(progress, self.name, np.asarray(by_row.any(1)))
            elif drowned.any():
                warn_afterwards(progress, self.link, self.name, self.balance is not None)
        return y

    def _rounded(
        self, multiply: _Multiply, samples: Floats, bias: Array | None
    ) -> tuple[Floats, Array]:
        """The results, and whether each sample's is drowned in the noise of rounding.

        Each sample has its own scale, which stays here. The server gets one public bound.
        """
        count, groups, nan_mask = len(samples), 1, None
        if self.balance is not None:
            samples *= self.balance.reshape(-1, *(1,) * (samples.ndim - 2))
            groups = self.geometry.groups  # no factor relates one group to another
        flat = samples.reshape(count, groups, -1)
        peaks = np.abs(flat).max(2, keepdims=True)
        if not peaks.max() < math.inf:  # zeros are sent in their place, like any other value
            nan_mask = ~np.isfinite(flat)
            flat[nan_mask] = 0
            peaks = np.abs(flat).max(2, keepdims=True)
        peaks[peaks == 0] = 1
        lost = flat / peaks * self.input_bound
        integers = np.rint(lost)
        product = multiply(integers.astype(np.int64).reshape(samples.shape))
        result: Floats = product * self._steps
        shape, result = result.shape, result.reshape(count, groups, -1)
        result *= peaks
        result = result.reshape(shape)
        if bias is not None:
            result += bias
        drowned = np.zeros(count, bool)
        if rehearsal.get() is None:
            lost -= integers
            lost *= peaks
            whole = result
            if self.later_bias is not None:
                whole = result + self.later_bias.reshape(self.geometry.channel_shape)
            drowned = self._noise.drowned(flat, lost, product, whole)
        if nan_mask is not None:
            result[outputs_reached(self.geometry, nan_mask.reshape(samples.shape))] = math.nan
            drowned &= ~nan_mask.any((1, 2))
        return result, drowned

    def _unrounded(self, multiply: _Multiply, samples: Floats) -> Floats:
        integers, bound = np.rint(samples), self.input_bound
        if not (np.abs(integers) <= bound).all():
            raise RangeError(
                f"the input of layer '{escape(self.name)}' has a value outside ±{bound}, which "
                "bounds its integers. Check the input, or export with more activation_bits."
            )
        steps = self.scale.reshape(self.geometry.channel_shape)
        return multiply(integers.astype(np.int64)) * steps
