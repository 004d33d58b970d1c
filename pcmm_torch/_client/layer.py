"""The key holder's side of one layer, which needs no weights: round, send, rescale."""

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from .._display.terminal import inert
from .._errors import RangeError
from .._plan.geometry import Geometry
from .link import Link
from .watch import layer_progress

REQUEST_VALUES = 2**20
"""The most ciphertexts in a request or its reply, unless one sample alone has more."""


class Rehearsal(Protocol):
    """Takes the place of every link while `summary` runs a model, in its thread only."""

    def begin(self, layer: "ClientLayer", shape: tuple[int, ...]) -> None: ...

    def product(self, layer: "ClientLayer", integers: Tensor, bound: int) -> Tensor: ...

    def compare(self, layer: "ClientLayer", x: Tensor, y: Tensor, bias: Tensor | None) -> None: ...

    def count_plain(self, macs: int) -> None:
        """For multiply-accumulates done in the clear outside torch, where it cannot see them."""


rehearsal: ContextVar[Rehearsal | None] = ContextVar("pcmm_rehearsal", default=None)


@dataclass(frozen=True, eq=False)
class ClientLayer:
    """A layer whose integer weights are behind `link`.

    `gain` is the largest L1 norm of one output's weights, and `scale` holds each output's weight
    scale, as float64.
    """

    name: str
    geometry: Geometry
    gain: int
    scale: Tensor = field(repr=False)
    weight_bits: int
    activation_bits: int
    link: Link = field(repr=False)

    def __post_init__(self) -> None:
        if (bound := self.gain * self.input_bound) > self.link.max_bound:
            excess = math.ceil(math.log2(bound / self.link.max_bound))
            raise RangeError(
                f"layer '{inert(self.name)}' could give integers up to {bound}, and the key "
                f"decrypts up to {self.link.max_bound}. Lower its weight_bits ({self.weight_bits}) "
                f"and activation_bits ({self.activation_bits}) by {excess} in all."
            )

    @property
    def input_bound(self) -> int:
        return (1 << (self.activation_bits - 1)) - 1

    def __call__(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """The layer's output for a float input, in the input's dtype and on its device."""
        if not x.is_floating_point():
            raise TypeError(
                f"layer '{inert(self.name)}' takes floating-point input, not {x.dtype}. "
                "Call .float() on it first."
            )
        if bias is not None:
            bias = bias.detach().to("cpu", torch.float64).reshape(self.geometry.channel_shape)
        return self._in_requests(x, x.dtype, lambda samples: self._rescaled(samples, bias))

    def multiply(self, integers: Tensor, bound: int) -> Tensor:
        """The exact product, as int64, for integers within the public ±`bound`."""
        return self._in_requests(integers, torch.int64, lambda part: self._product(part, bound))

    def _in_requests(
        self, x: Tensor, dtype: torch.dtype, run: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Apply `run` to the samples of `x`, few enough at a time to keep memory in bounds."""
        try:
            shape = tuple(self.geometry.output_shape(tuple(x.shape)))
        except ValueError as error:
            raise ValueError(f"layer '{inert(self.name)}': {error}") from None
        dims = self.geometry.sample_dims
        count = math.prod(shape[:-dims])
        result = torch.empty(shape, dtype=dtype, device=x.device)
        if result.numel() == 0:
            return result
        if (observer := rehearsal.get()) is not None:
            observer.begin(self, tuple(x.shape))
        sources = x.detach().reshape(count, *x.shape[-dims:])
        targets = result.view(count, *shape[-dims:])
        step = max(REQUEST_VALUES // max(sources[0].numel(), targets[0].numel()), 1)
        starts = range(0, count, step)
        with layer_progress() as progress:
            for request, start in enumerate(starts):
                progress.begin(self.name, request, len(starts))
                targets[start : start + step] = run(sources[start : start + step].cpu())
            progress(1, 1)
        return result

    def _rescaled(self, samples: Tensor, bias: Tensor | None) -> Tensor:
        # Each sample has its own scale, which stays here. The evaluator gets `input_bound` alone.
        samples = samples.to(torch.float64)
        peaks = samples.abs().amax(dim=tuple(range(1, samples.dim())), keepdim=True)
        if not peaks.isfinite().all():
            raise RangeError(
                f"the input of layer '{inert(self.name)}' holds "
                f"{samples[~samples.isfinite()][0].item()}, which cannot be encrypted. Check the "
                "model's input, and the steps before this layer for an overflow."
            )
        peaks[peaks == 0] = 1
        integers = (samples / peaks).mul_(self.input_bound).round_().to(torch.int64)
        y = self._product(integers, self.input_bound).to(torch.float64)
        y.mul_(self.scale.reshape(self.geometry.channel_shape) / self.input_bound).mul_(peaks)
        if bias is not None:
            y += bias
        if (observer := rehearsal.get()) is not None:
            observer.compare(self, samples, y, bias)
        return y

    def _product(self, integers: Tensor, bound: int) -> Tensor:
        if (observer := rehearsal.get()) is not None:
            return observer.product(self, integers, bound)
        shape = tuple(self.geometry.output_shape(tuple(integers.shape)))
        return self.link.product(self.name, integers, bound, shape=shape, gain=self.gain)
