"""From a layer's float weights to its integer kernel and its client side, and back."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._client.layers import ClientLayer
from .._client.links import Link
from .._client.noise import noise_share
from .._client.splitting import cheapest_split
from .._errors import RangeError
from .._io.plain import Floats, peak
from .._io.terminal import ProgressBar, escape
from .._pickles import pickled
from .._plan.geometry import Array, Geometry, LinearGeometry
from .._plan.kernel import Kernel
from .._plan.matrix import check_method, row_blocks
from .._plan.quantize import WHOLE, at_each_weight, balanced, largest_integer, quantize_weights
from .balancing import Balance, balance_for, check_balance
from .selection import DEFAULT_ACTIVATION_BITS, DEFAULT_WEIGHT_BITS, Bits, Unset, bits_for

# What rounding took from each weight is kept, so that `summary` can compare with the float model.
# It counts in steps of the weight's scale over this, as did the bytes of the first release.
_RESIDUAL_STEPS = 254
_SINGLE_PRECISION_UP_TO = 2**20  # weights, past which half is enough

# A balanced layer of so few weights costs about a millisecond, and gets these bits unless the user
# has set others. A convolution pays for its bits at every pixel.
_FEW_WEIGHTS = 2**14
_LINEAR_BITS = 16, 16
_CONVOLUTION_BITS = 12, 14


@pickled
class Rounding(NamedTuple):
    """How a layer is rounded. `balance` has each input feature's factor."""

    weight_bits: int
    activation_bits: int
    balance: Floats | None


def _unless_set(asked: Sequence[int], others: Sequence[int]) -> tuple[int, int]:
    first, second = (b if isinstance(a, Unset) else a for a, b in zip(asked, others, strict=True))
    return first, second


def is_for_tables(layers: Iterable[tuple[Geometry, Array]], balance: Balance) -> bool:
    """Whether these weights make a small model of linear layers, of which one is balanced.

    Its other layers then meet values in natural units too, though their weights need not show it.
    """
    small, size = [], 0
    for geometry, weight in layers:
        size += weight.size
        if size > 2 * _FEW_WEIGHTS or not isinstance(geometry, LinearGeometry):
            return False
        small.append((geometry, weight))
    return any(balance_for(*layer, balance) is not None for layer in small)


def choose_rounding(
    geometry: Geometry, weight: Array, bits: tuple[int, int], balance: Balance, for_tables: bool
) -> Rounding:
    factors = balance_for(geometry, weight, balance)
    if for_tables or (factors is not None and weight.size <= _FEW_WEIGHTS):
        is_linear = isinstance(geometry, LinearGeometry)
        bits = _unless_set(bits, _LINEAR_BITS if is_linear else _CONVOLUTION_BITS)
    return Rounding(int(bits[0]), int(bits[1]), factors)


def round_layer(
    name: str,
    geometry: Geometry,
    weight: Array,
    link: Link,
    *,
    weight_bits: int,
    activation_bits: int,
    method: str,
    balance: Balance = "auto",
    for_tables: bool = False,
    input_bound: int | None = None,
    regrouped: bool = False,
    trained: Rounding | None = None,
) -> ClientLayer:
    """Round `weight`, which is in torch's layout, and put its kernel behind `link`.

    `input_bound` is for a layer whose inputs come already rounded, to a range of their own, and
    so cannot be balanced. `trained` is the rounding that `prepare_qat` has fitted the weights to,
    which holds where the user has set no other.
    """
    bits = weight_bits, activation_bits
    if trained is not None:
        bits = _unless_set(bits, trained[:2])
    if trained is not None and balance == "auto":
        rounding = Rounding(*bits, trained.balance)
    else:
        rounding = choose_rounding(geometry, weight, bits, not input_bound and balance, for_tables)
    weight = balanced(geometry, weight, rounding.balance)
    try:
        integers, scale = quantize_weights(geometry, weight, rounding.weight_bits)
    except RangeError as error:
        raise RangeError(f"layer '{escape(name)}': {error}") from None
    rows, rounded = geometry.by_output(weight), geometry.by_output(integers)
    residual = np.empty(rows.shape, "f4" if rows.size <= _SINGLE_PRECISION_UP_TO else "f2")
    for block in row_blocks(*rows.shape):
        residual[block] = (rows[block] / scale[block, None] - rounded[block]) * _RESIDUAL_STEPS
    layer = integer_layer(
        *(name, geometry, integers, scale, link),
        method=method,
        input_bound=input_bound,
        residual=residual,
        regrouped=regrouped,
        **rounding._asdict(),
    )
    is_meant = trained is not None and trained[:2] == bits
    return dataclasses.replace(layer, noise_share=0.0) if is_meant else layer


def integer_layer(
    name: str,
    geometry: Geometry,
    integers: Array,
    scale: Floats,
    link: Link,
    *,
    weight_bits: int,
    activation_bits: int,
    method: str,
    input_bound: int | None = None,
    residual: Array | None = None,
    **fields: Any,
) -> ClientLayer:
    """A layer of `integers` in torch's layout, with a scale for each output, behind `link`.

    With no `residual` they are the model's own, and exact. `fields` are the layer's.
    """
    bits, bound = (weight_bits, activation_bits), input_bound or largest_integer(activation_bits)
    kernel, rows = Kernel(geometry, integers, method), geometry.by_output(integers)
    width = max(peak(rows), 1).bit_length() + 1
    split = cheapest_split(geometry, width, kernel.gain * bound, bound, link.max_bound)
    if (limbs := split.weights) != WHOLE:  # the inputs' limbs must suit the limbs' true gain
        served = limbs.widened(geometry)
        kernel = Kernel(served, served.from_output(limbs.split(rows)), method)
        bounds = kernel.gain * bound, bound, link.max_bound
        split = cheapest_split(served, limbs.bits, *bounds, weights_too=False)
    if residual is None:
        residual = np.broadcast_to(np.int8(0), rows.shape)
    link.kernels[name], link.residuals[name] = kernel, residual
    return ClientLayer(
        *(name, geometry, kernel.gain, scale, int(weight_bits), int(activation_bits), bound, link),
        weight_limbs=limbs,
        input_limbs=split.inputs,
        noise_share=noise_share(rows, residual, _RESIDUAL_STEPS, min(bits)),
        **fields,
    )


def _weight(layer: ClientLayer, residual: Array | None) -> Floats:
    kernel = layer.link.kernels[layer.name]
    rows = layer.weight_limbs.join(kernel.geometry.by_output(kernel.weights)).astype(np.float64)
    if residual is not None:
        rows += residual / _RESIDUAL_STEPS
    rows *= layer.scale[:, None]
    weight = layer.geometry.from_output(rows)
    return (
        weight if layer.balance is None else weight * at_each_weight(layer.geometry, layer.balance)
    )


def rounded_weight(layer: ClientLayer) -> Floats:
    """The weights that the layer computes with, in torch's layout."""
    return _weight(layer, None)


def float_weight(layer: ClientLayer) -> Floats | None:
    """Those that they were rounded from, if that can be known."""
    residual = layer.link.residuals.get(layer.name)
    return None if residual is None else _weight(layer, residual)


@dataclasses.dataclass(frozen=True, eq=False)
class DraftLayer:
    """A layer of the node `node`, before any rounding. Tied layers share their `weights` array.

    Attributes:
        weights: In torch's layout. They are floats, or with a `scale` for each output the model's
            own integers, of `weight_bits` bits.
        regrouped: Whether the floats are a quantized model's, with several scales in one output.
        exact: Whether the inputs are integers already, which are encrypted as they are.
        input_bits: The width of those integers, if their type limits it. They come less their zero
            point, which may be secret and so must not shape the bound.
    """

    name: str
    node: str
    geometry: Geometry
    weights: Array
    scale: Floats | None
    weight_bits: int
    regrouped: bool
    exact: bool
    input_bits: int


def round_layers(
    layers: Sequence[DraftLayer],
    left_out: Sequence[str],
    link: Link,
    *,
    weight_bits: Bits = DEFAULT_WEIGHT_BITS,
    activation_bits: Bits = DEFAULT_ACTIVATION_BITS,
    balance: Balance = "auto",
    method: str = "auto",
) -> list[ClientLayer]:
    """A pattern of bits may name a layer, its node, or one of the nodes that were `left_out`."""
    check_method(method)
    check_balance(balance)
    names = [(layer.name, layer.node) for layer in layers] + [(node, node) for node in left_out]
    for_weights = bits_for("weight_bits", weight_bits, names, default=DEFAULT_WEIGHT_BITS)
    for_inputs = bits_for(
        "activation_bits", activation_bits, names, default=DEFAULT_ACTIVATION_BITS
    )
    floats = ((layer.geometry, layer.weights) for layer in layers if layer.scale is None)
    options = {"balance": balance, "for_tables": is_for_tables(floats, balance)}
    rounded: list[ClientLayer] = []
    twins: dict[object, str] = {}
    with ProgressBar("Rounding", len(layers), unit="layers") as bar:
        for draft, *bits in zip(layers, for_weights, for_inputs, strict=False):
            bar.note(draft.name)
            rounded.append(layer := _rounded(draft, link, bits, method, options))
            integers = layer.weight_bits, layer.weight_limbs, layer.balance is None
            twin = twins.setdefault((id(draft.weights), layer.geometry, integers), layer.name)
            link.kernels[layer.name] = link.kernels[twin]  # tied weights get one plan
            link.residuals[layer.name] = link.residuals[twin]
            bar.advance()
    return rounded


def _rounded(
    layer: DraftLayer, link: Link, bits: Sequence[int], method: str, for_floats: dict[str, Any]
) -> ClientLayer:
    options: dict[str, Any] = {"activation_bits": layer.input_bits or bits[1], "method": method}
    if layer.exact:
        own = layer.input_bits
        options["input_bound"] = 2**own - 1 if own else largest_integer(bits[1])
        options["activation_bits"] = int(options["activation_bits"])
    parts = layer.name, layer.geometry, layer.weights
    if layer.scale is not None:
        return integer_layer(*parts, layer.scale, link, weight_bits=layer.weight_bits, **options)
    options |= for_floats
    return round_layer(*parts, link, weight_bits=bits[0], regrouped=layer.regrouped, **options)
