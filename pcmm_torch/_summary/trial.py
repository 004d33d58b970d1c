"""A model tried on samples, simulated beside its float self, and `choose_bits`.

An ONNX model needs no torch for this.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from numbers import Real
from typing import Any, Self

from .._bundle.selection import MOST_BITS, Only
from .._client.balancing import Balance
from .._client.closeness import Closeness
from .._client.link import Link
from .._client.product import Rehearsal, rehearsing
from .._client.search import OPTIONS, Setting, cheapest_bits
from .._errors import RangeError
from .._io.extras import is_onnx, is_tensor, loaded_torch
from .rehearsals import Counting

Model = Callable[..., Any]
Call = tuple[Sequence[Any], Mapping[str, Any]]
"""The arguments of one forward pass, in order and by name."""

_MARGIN = 0.95  # the search rounds a copy of the weights, which is not quite the model's


class Trial:
    """`simulated(**options)` gives the private model for `convert`'s bits and `balance`."""

    def __init__(
        self, reference: Model, simulated: Callable[..., Model], calls: Iterable[Call]
    ) -> None:
        self._simulated, self._calls = simulated, list(calls)
        self._expected = [_run(reference, call) for call in self._calls]
        if not Closeness().add(self._expected, self._expected).values:
            raise ValueError(
                "the model gave no values to compare on these samples. Give it at least one "
                "sample, and have it return tensors, alone or in tuples, lists or dictionaries."
            )

    @classmethod
    def of_onnx(cls, model: Any, calls: Iterable[Call], only: Only, exclude: Only) -> Self:
        from .._onnx.export.draft import Draft, float_graph

        draft = Draft.of(model, only, exclude)
        return cls(float_graph(model), lambda **o: draft.private(Link(simulate=True), **o), calls)

    @classmethod
    def of_module(cls, model: Any, calls: Iterable[Call], only: Only, exclude: Only) -> Self:
        from .._convert.conversion import convert
        from .._convert.replica import replicate
        from .._convert.surgery import float_model

        def simulated(**options: Any) -> Any:
            return convert(model, only=only, exclude=exclude, simulate=True, **options)

        return cls(replicate(float_model(model)), simulated, calls)

    def _compared(self, private: Model) -> Closeness:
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


def _run(model: Model, call: Call) -> Any:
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
