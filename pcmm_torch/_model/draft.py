"""A model as every framework hands it over: a `Draft` before rounding, a `RoundedModel` after.

front end (torch, or ONNX)  ->  Draft
round_layers(draft, options, link)  ->  layers, which `Draft.bind` puts into the model
report(model), write(model, path)  for the `RoundedModel` that the front end makes of that
"""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from .._client.layers import Layer
from .._io.plain import Floats
from .._io.terminal import escape
from .._pickles import pickled
from .._plan.geometry import Array, Geometry
from .selection import Names

TIED = "tied layer"
"""The kind of a part that stays plain because the client holds its weights anyway."""

_Private = TypeVar("_Private", covariant=True)


@pickled
class Rounding(NamedTuple):
    """How a layer is rounded. `balance` has each input feature's factor.

    It is `automatic` if nobody has set either width.
    """

    weight_bits: int
    activation_bits: int
    balance: Floats | None
    automatic: bool = False


class Quantized(NamedTuple):
    """A model's own integer weights, in torch's layout, with a scale for each output."""

    integers: Array
    scale: Floats
    bits: int


@dataclasses.dataclass(frozen=True, eq=False)
class DraftLayer:
    """A layer before any rounding.

    Attributes:
        names: The name that the evaluator will know, then others that a pattern may match.
        weights: Floats in torch's layout. A layer that has only `quantized` ones keeps those.
        tie: The same for layers that share their weights.
        weight_bits: Those that the layer had in the model, if it had any.
        trained: The rounding that `prepare_qat` has fitted the weights to.
        regrouped: Whether the floats are a quantized model's, with several scales in one output.
        exact: Whether the inputs are integers already, which are encrypted as they are.
        input_bits: The width of those integers, if their type limits it. They come less their zero
            point, which may be secret and so must not shape the bound.
        exposed_as: A tensor of the client's that shows some of the weights, or all.
        later_bias: What the model adds to each output once the layer has given it.
        has_offsets: Whether the batch norm that follows the layer `shows_offsets`.
    """

    names: Names
    geometry: Geometry
    weights: Array | None
    tie: Hashable
    _: dataclasses.KW_ONLY
    quantized: Quantized | None = None
    weight_bits: int | None = None
    trained: Rounding | None = None
    regrouped: bool = False
    exact: bool = False
    input_bits: int | None = None
    exposed_as: str | None = None
    later_bias: Floats | None = None
    has_offsets: bool = False

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def values(self) -> Array:
        """The floats, or else the integers."""
        if self.weights is not None:
            return self.weights
        assert self.quantized is not None
        return self.quantized.integers


@dataclasses.dataclass(frozen=True, eq=False)
class Draft(Generic[_Private]):
    """The layers that are to be encrypted, and the rest of the model, which no bits change.

    Attributes:
        left_out: The names of the layers that could have been encrypted, and are not.
        bind: Gives the private model, with these rounded layers in their places. Call it once:
            other bits are tried in a rehearsal.
    """

    layers: Sequence[DraftLayer]
    left_out: Sequence[Names]
    bind: Callable[[Sequence[Layer]], _Private]


@dataclasses.dataclass(frozen=True, eq=False)
class RoundedModel:
    """All that the report and the writer need of a private model.

    Attributes:
        source: The kind of its client half, as the manifest names it.
        plain: The kind of each part that keeps its weights at the client.
        held: The count of weights in each part of the client half, if that is known.
        exposed: The client's tensor for each encrypted layer whose weights the client has too.
        write_client: Writes the client half to a path, given each layer's arrays by its name.
    """

    source: str
    layers: Sequence[Layer]
    plain: Mapping[str, str]
    held: Mapping[str, int] | None
    exposed: Mapping[str, str]
    write_client: Callable[[Path, Mapping[str, Mapping[str, Array]]], object]


def shows_offsets(mean: Array, variance: Array) -> bool:
    """Whether a batch norm removes most of what it is given, and so magnifies the rounding."""
    return bool(np.mean(np.square(mean, dtype=float) / 16 > variance) > 0.25)


def all_tied(name: str) -> ValueError:
    return ValueError(
        f"nothing to encrypt: the client needs the weights of '{escape(name)}' for another purpose "
        "too, such as a tied embedding, and so it is with every layer that was chosen. Encrypting "
        "them would hide nothing. To do so all the same, name them in only=."
    )


def not_a_model(expected: str, model: object) -> TypeError:
    """The error for what no front end takes."""
    remedy = ""
    if any(kind.__module__.startswith("sklearn.") for kind in type(model).__mro__):
        remedy = " Turn a scikit-learn model into ONNX first: skl2onnx.to_onnx(model, x[:1])."
    return TypeError(f"{expected}, not a {type(model).__name__}.{remedy}")
