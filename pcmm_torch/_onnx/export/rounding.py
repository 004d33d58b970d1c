"""From the layers of a model that has been cut to their integers, behind a link."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ..._bundle.selection import DEFAULT_ACTIVATION_BITS, DEFAULT_WEIGHT_BITS, Bits, bits_for
from ..._client.balancing import Balance, check_balance
from ..._client.layer import ClientLayer
from ..._client.link import Link
from ..._client.rounding import integer_layer, is_for_tables, round_layer
from ..._display.progress import ProgressBar
from ..._io.plain import Floats
from ..._plan.geometry import Array, Geometry
from ..._plan.matrix import check_method
from ..._plan.quantize import largest_integer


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
