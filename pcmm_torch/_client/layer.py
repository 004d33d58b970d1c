"""The key holder's side of one layer, which needs no weights: batch, round, ask and rescale."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from .._bundle.manifest import LayerFacts
from .._bundle.writing import WholeLayer
from .._display.progress import forward_pass
from .._display.terminal import inert
from .._elgamal.commitment import commit
from .._elgamal.compact import POINT_BYTES
from .._errors import FormatError, RangeError, UnsupportedError
from .._io.limits import check_shape
from .._io.plain import Floats
from .._io.record import REMEDY
from .._plan.geometry import Array
from .link import Link
from .product import Layer, Product, rehearsal

REQUEST_VALUES = 2**20
"""The most ciphertexts in a request or its reply, unless one sample alone has more."""


@dataclass(frozen=True, eq=False)
class ClientLayer(Layer):
    """A layer whose integer weights are behind `link`.

    `scale` holds each output's weight scale. Its inputs are integers within ±`input_bound`.
    """

    scale: Floats = field(repr=False)
    weight_bits: int
    activation_bits: int
    input_bound: int
    link: Link = field(repr=False)

    def __post_init__(self) -> None:
        if (bound := self.gain * self.input_bound) > self.link.max_bound:
            excess = math.ceil(math.log2(bound / self.link.max_bound))
            raise RangeError(
                f"layer '{inert(self.name)}' could give integers up to {bound}, and the key "
                f"decrypts up to {self.link.max_bound}. Lower its weight_bits ({self.weight_bits}) "
                f"and activation_bits ({self.activation_bits}) by {excess} in all."
            )

    @classmethod
    def of(cls, facts: LayerFacts, arrays: Mapping[str, Array], link: Link) -> Self:
        """A bundle's layer, from its manifest and its arrays in the client half."""
        geometry, subject = facts.geometry, f"layer '{inert(facts.name, limit=200)}'"

        def stored(kind: str, dtype: str, *shape: int) -> Array:
            array = arrays.get(kind, np.empty(0))
            if array.dtype != dtype or array.shape != shape or not np.isfinite(array).all():
                raise FormatError(
                    f"the client half's {kind} for {subject} are not "
                    f"{' × '.join(map(str, shape))} finite {dtype} values. {REMEDY}"
                )
            return array

        commitments = None
        if link.compact is not None and link.compact.verify:
            if "commitments" not in arrays:
                raise UnsupportedError(
                    f"verify=True needs commitments, and the bundle has none for {subject}. Ask "
                    "its owner to export it with commit=True (--commit)."
                )
            channels = math.prod(geometry.set_up_shape(1))
            commitments = stored("commitments", "uint8", channels, geometry.taps, POINT_BYTES)
        scale = stored("scales", "float64", geometry.channel_shape[0])
        bits = facts.weight_bits, facts.activation_bits, facts.input_bound
        return cls(facts.name, geometry, facts.gain, scale, *bits, link, commitments=commitments)

    def whole(self, *, committed: bool = False) -> WholeLayer:
        """With its weights, which must be at hand."""
        kernel = self.link.kernels[self.name]
        extras = {"commitments": commit(kernel)} if committed else {}
        bits = self.weight_bits, self.activation_bits, self.input_bound
        return WholeLayer(self.name, kernel, self.scale, *bits, extras)

    def __call__(self, x: Array, bias: Array | None = None, dtype: DTypeLike = np.float64) -> Array:
        """The layer's output for real numbers, which are rounded sample by sample."""
        return self._batched(x, bias, dtype, self._rounded)

    def exact(self, x: Array) -> Floats:
        """The same for an input that holds whole numbers already, and is encrypted as it is."""
        return self._batched(x, None, np.float64, self._unrounded)

    def _batched(
        self,
        x: Array,
        bias: Array | None,
        dtype: DTypeLike,
        run: Callable[[Product, Floats], Floats],
    ) -> Array:
        """Apply `run` to the samples of `x`, few enough at a time to keep memory in bounds."""
        try:
            y = np.empty(self.geometry.output_shape(x.shape), dtype)
        except ValueError as error:
            raise ValueError(f"layer '{inert(self.name)}': {error}") from None
        if not y.size:
            return y
        dims = self.geometry.sample_dims
        samples, results = x.reshape(-1, *x.shape[-dims:]), y.reshape(-1, *y.shape[-dims:])
        if bias is not None:
            bias = bias.reshape(self.geometry.channel_shape)
        if (
            values := max(x.size, y.size) // len(samples)
        ) > REQUEST_VALUES and not self.link.simulate:
            check_shape((values,), "one sample, flat,")

        def ask(part: slice) -> None:
            progress.begin(self.name, part.start / len(samples), part.stop / len(samples))
            result = run(product, samples[part].astype(np.float64))
            results[part] = result if bias is None else result + bias

        with forward_pass(1) as progress, np.errstate(over="ignore", under="ignore"):
            product = self.link.product_for(self, samples.shape)
            self.link.in_requests(self, samples.shape, max(REQUEST_VALUES // values, 1), ask)
            progress(1, 1)
        if (observer := rehearsal.get()) is not None:
            observer.observe(self, x, y, bias)
        return y

    def _rounded(self, product: Product, samples: Floats) -> Floats:
        # Each sample has its own scale, which stays here. The server gets `input_bound` alone.
        peaks = np.abs(samples).max(tuple(range(1, samples.ndim)), keepdims=True)
        if not np.isfinite(peaks).all():
            raise RangeError(
                f"the input of layer '{inert(self.name)}' holds "
                f"{samples[~np.isfinite(samples)][0]}, which cannot be encrypted. Check the "
                "model's input, and the steps before this layer for an overflow."
            )
        peaks[peaks == 0] = 1
        integers = np.rint(samples / peaks * self.input_bound).astype(np.int64)
        steps = self.scale.reshape(self.geometry.channel_shape) / self.input_bound
        result: Floats = product(self, integers, self.input_bound) * steps * peaks
        return result

    def _unrounded(self, product: Product, samples: Floats) -> Floats:
        integers, bound = np.rint(samples), self.input_bound
        if not (within := np.abs(integers) <= bound).all():
            raise RangeError(
                f"the input of layer '{inert(self.name)}' holds {samples[~within][0]:g}, but it "
                f"takes integers within ±{bound}. Check the input, or export with more "
                "activation_bits."
            )
        steps = self.scale.reshape(self.geometry.channel_shape)
        return product(self, integers.astype(np.int64), bound) * steps
