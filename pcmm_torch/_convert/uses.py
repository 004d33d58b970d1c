"""Watches runs of a module's `forward`, and notes how each weight is used in them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import UnsupportedError
from .._plan.geometry import ConvGeometry, Geometry
from .contraction import split_factor
from .convolutions import block_of, by_group, differs_in_padding_at_most
from .forms import Form, Source
from .sealed import SealedWeight, dispatch, is_handled, leaves, name_of, sealed_in
from .tiles import Grid, by_source, fewest_tiles, form_for
from .unknown import Run, Unknown
from .views import CASTS, JOINS, MOVES, SCALINGS

_MOST_LAYERS = 1024
"""In one tensor. With more, the model looks rows up in a table, and the server would see which."""


@dataclasses.dataclass
class Weight:
    """What is known so far of one tensor."""

    values: Tensor
    forms: list[Form]
    optional: bool
    """Whether it may stay plain. That of a linear layer or a convolution is refused instead."""
    read: bool = False
    """Whether anything other than a product needs the values of an optional one."""


@dataclasses.dataclass
class Outcome:
    """What happened in one run."""

    run: Run
    multiplied: set[Source] = dataclasses.field(default_factory=set)
    refusals: dict[Source, UnsupportedError] = dataclasses.field(default_factory=dict)
    called: set[str] = dataclasses.field(default_factory=set)
    guessed: set[Source] = dataclasses.field(default_factory=set)
    """Those whose views took an unknown size or factor, and so may differ in a real call."""
    indexed: set[Source] = dataclasses.field(default_factory=set)
    """Those that took an unknown index, which is tried as a number and as a tensor."""


def _sources(value: object) -> list[Source]:
    return [s for weight in sealed_in(value) for s in weight.sources if isinstance(s, Source)]


def _has_unknown(value: object) -> bool:
    return any(isinstance(leaf, Unknown) for leaf in leaves(value))


def _mapped(value: Any, change: Any) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_mapped(item, change) for item in value)
    return change(value)


def _sizes(sizes: list[Any], weight: SealedWeight) -> list[int]:
    """A reshape's sizes. One that is unknown follows from the rest, and a last one is kept."""
    free = sum(isinstance(size, Unknown) or size == -1 for size in sizes)
    if free > 1 and isinstance(sizes[-1], Unknown) and weight.dim() > 1:
        sizes[-1] = weight.shape[-1]
    return [-1 if isinstance(size, Unknown) else size for size in sizes]


class Uses:
    """A `Surveyor`. All of the model's weights are sealed, with no layers behind them."""

    outcome: Outcome

    def __init__(self, weights: Mapping[Source, Weight]) -> None:
        self.weights = weights

    def escapes(self, value: object) -> None:
        """There is no telling what becomes of the weights in `value`."""
        for source in _sources(value):
            self.weights[source].read |= self.weights[source].optional

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        unknown, name = self.outcome.run.unknown, name_of(func)
        args, kwargs = _mapped((tuple(args), kwargs), self._plain_if_read)
        if not (sources := _sources((args, kwargs))):
            return unknown if _has_unknown((args, kwargs)) else func(*args, **kwargs)
        if name == "method" or (name in CASTS and isinstance(args[0], Unknown)):
            self.escapes((args, kwargs) if name == "method" else ())
            return unknown
        try:
            guessed_args, guessed_kwargs = self._guessed(name, args, kwargs)
            return dispatch(func, guessed_args, guessed_kwargs)
        except Exception as error:
            handled = is_handled(name)
            if handled and self.outcome.indexed.intersection(sources):
                raise
            refused = isinstance(error, UnsupportedError)
            if self._give_up(name, (args, kwargs), sources, refused=refused):
                return self.call(func, args, kwargs)
            unsure = self.outcome.guessed.intersection(sources) or (
                name in JOINS and _has_unknown(args)
            )
            if isinstance(error, UnsupportedError) and not (handled and unsure):
                self.outcome.refusals.setdefault(sources[0], error)
            return unknown

    def _give_up(self, name: str, operands: Any, sources: list[Source], *, refused: bool) -> bool:
        """Leave plain the smallest optional weight, such as a bias, or all if none is an input."""
        weights = (self.weights[source] for source in sources)
        optional = [w for w in weights if w.optional and not w.read and (refused or not w.forms)]
        optional.sort(key=lambda weight: weight.values.numel())
        tensors = (leaf for leaf in leaves(operands) if isinstance(leaf, Tensor))
        constant = name not in SCALINGS and all(isinstance(t, SealedWeight) for t in tensors)
        for weight in optional if constant else optional[:1]:
            weight.read = True
        return bool(optional)

    def _plain_if_read(self, value: Any) -> Any:
        if not isinstance(value, SealedWeight):
            return value
        if not all(self.weights[source].read for source in _sources(value)):
            return value
        if self.outcome.guessed.intersection(_sources(value)):
            return self.outcome.run.unknown
        parts = (self.weights[s].values if isinstance(s, Source) else s for s in value.sources)
        flat = torch.cat([part.detach().flatten() for part in parts]).to(value.dtype)
        plain = flat.view(value.shape) if value.places is None else flat[sum(value.places)]
        return plain if value.factor is None else plain * value.factor

    def _guessed(self, name: str, args: Any, kwargs: Any) -> Any:
        """The arguments, with something plausible for each unknown that is not an input."""
        weight, outcome = next(sealed_in((args, kwargs))), self.outcome
        sources = _sources(weight)
        if name in ("sum", "mean") and outcome.guessed.intersection(sources):
            axes = [axis for axis in leaves((args[1:2], kwargs.get("dim"))) if axis is not None]
            if not axes or max(axes) >= 0:
                raise IndexError("the input's rank is unknown")
        if not _has_unknown((args, kwargs)):
            return args, kwargs
        if name in JOINS:
            raise UnsupportedError("a weight is joined with an input")
        if name in CASTS:
            return (weight, weight.dtype), {}
        if name.startswith("conv"):
            sizes = {k: v for k, v in kwargs.items() if k not in ("input", "weight", "bias")}
            if _has_unknown((args[6:7], sizes.get("groups"))):  # as many as the input has channels
                args, sizes = args[:6], sizes | {"groups": len(weight)}
            rest, sizes = _mapped((args[3:], sizes), lambda v: 1 if isinstance(v, Unknown) else v)
            return (*args[:3], *rest), kwargs | sizes
        if name in SCALINGS:
            outcome.guessed.update(sources)
            factor = torch.empty(weight.shape, dtype=weight.dtype, device="cpu")
            return _mapped((args, kwargs), lambda v: factor if isinstance(v, Unknown) else v)
        if name not in MOVES or args[0] is not weight:
            return args, kwargs
        outcome.guessed.update(sources)
        if name in ("view", "reshape"):
            return (weight, _sizes(list(leaves((args[1:], kwargs))), weight)), {}

        def guess(value: Any) -> Any:
            if isinstance(value, slice) and _has_unknown(value):
                return slice(None)
            if not isinstance(value, Unknown):
                return value
            if name not in ("__getitem__", "index", "index_select"):
                return 1
            outcome.indexed.update(sources)
            return outcome.run.choose(sources[0], (0, torch.zeros(1, dtype=torch.int64)))

        return _mapped((args, kwargs), guess)

    def product(self, weight: SealedWeight, batch: int, summed: int, *, apart: bool) -> Any:
        if weight.factor is not None and split_factor(weight, batch, summed) is None:
            return NotImplemented
        for source, grid in by_source(weight, Grid.of(weight, batch, summed)):
            if isinstance(source, Source):
                forms = self.weights[source].forms
                if not fewest_tiles(forms, grid):
                    form = form_for(source.shape, grid, apart=apart)
                    looked_up = source in self.outcome.indexed and len(grid.axes[1]) == 1
                    if form is None or form.count > _MOST_LAYERS or looked_up:
                        return NotImplemented
                    forms.append(form)
                self.outcome.multiplied.add(source)
        return self.outcome.run.unknown

    def convolution(self, weight: SealedWeight, geometry: Geometry) -> Any:
        assert isinstance(geometry, ConvGeometry)
        if block_of(weight) is None:
            if geometry.transposed:
                return NotImplemented
            return self.product(by_group(weight, geometry), 1, geometry.dims + 1, apart=False)
        source, forms = weight.source, self.weights[weight.source].forms
        if not any(
            f.is_in_order and differs_in_padding_at_most(f.geometry, geometry) for f in forms
        ):
            forms.append(Form.in_order(source.shape, geometry))
        self.outcome.multiplied.add(source)
        return self.outcome.run.unknown
