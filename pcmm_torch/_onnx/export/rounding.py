"""From the layers of a model that has been cut to their integers, behind a link."""

import dataclasses
from collections.abc import Sequence

from ..._bundle.selection import DEFAULT_ACTIVATION_BITS, DEFAULT_WEIGHT_BITS, Bits, bits_for
from ..._client.layer import ClientLayer
from ..._client.link import Link
from ..._client.rounding import largest_integer, round_layer
from ..._display.progress import ProgressBar
from ..._errors import RangeError
from ..._io.plain import Floats, describe_integer
from ..._plan.geometry import Array, Geometry
from ..._plan.kernel import Kernel
from ..._plan.matrix import check_method
from ..graphs import named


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
    method: str = "auto",
) -> list[ClientLayer]:
    """A pattern of bits may name a layer, its node, or one of the nodes that were `left_out`."""
    check_method(method)
    names = [(layer.name, layer.node) for layer in layers] + [(node, node) for node in left_out]
    for_weights = bits_for("weight_bits", weight_bits, names, default=DEFAULT_WEIGHT_BITS)
    for_inputs = bits_for(
        "activation_bits", activation_bits, names, default=DEFAULT_ACTIVATION_BITS
    )
    rounded: list[ClientLayer] = []
    twins: dict[object, str] = {}
    with ProgressBar("Rounding", len(layers), unit="layers") as bar:
        for layer, *bits in zip(layers, for_weights, for_inputs, strict=False):
            bar.note(layer.name)
            rounded.append(_rounded(layer, link, bits[0], layer.input_bits or bits[1], method))
            twin = twins.setdefault((id(layer.weights), layer.geometry, bits[0]), layer.name)
            link.kernels[layer.name] = link.kernels[twin]  # tied weights get one plan
            if twin in link.residuals:
                link.residuals[layer.name] = link.residuals[twin]
            bar.advance()
    return rounded


def _rounded(
    layer: DraftLayer, link: Link, weight_bits: int, activation_bits: int, method: str
) -> ClientLayer:
    name, geometry = layer.name, layer.geometry
    bound = 2**layer.input_bits - 1 if layer.input_bits else largest_integer(activation_bits)
    if layer.scale is None:
        return round_layer(
            name,
            geometry,
            layer.weights,
            link,
            weight_bits=weight_bits,
            activation_bits=activation_bits,
            method=method,
            input_bound=bound,
        )
    kernel = link.kernels[name] = Kernel(geometry, layer.weights, method)
    if (largest := kernel.gain * bound) > link.max_bound:
        raise RangeError(
            f"layer {named(name)} keeps the model's own integers, which could give results up "
            f"to {describe_integer(largest)}, and a key decrypts up to "
            f"{describe_integer(link.max_bound)}. Quantize the model to fewer bits, lower "
            "activation_bits, or name the layer in exclude=."
        )
    bits = layer.weight_bits, activation_bits
    return ClientLayer(name, geometry, kernel.gain, layer.scale, *bits, bound, link)
