"""A layer's arrays in a client half, to and from the fields of a `ClientLayer`.

| Kind | Content |
|---|---|
| scales | Each output's weight scale |
| balance | Each input feature's factor |
| limbs | The count and the bits of the weights' limbs, the count of the input's, and its bound |
| noise | The share of the usual rounding noise that the layer has |
| regrouped | Present if the weights were quantized by groups, and have been rounded again |
| commitments | For `verify=True` |
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._bundle.manifest import LayerFacts
from .._display.terminal import inert
from .._elgamal.compact import POINT_BYTES
from .._errors import FormatError, UnsupportedError
from .._io.record import REMEDY
from .._plan.geometry import Array
from .._plan.limbs import WHOLE, Limbs
from .._plan.quantize import group_count, input_features
from .link import Link
from .splitting import cheapest_split

_WIDEST = 48  # bits in all the limbs of an integer, which itself has at most 33


def stored_arrays(fields: Mapping[str, Any]) -> dict[str, Array]:
    """Those that an ordinary layer does without."""
    weights, inputs, arrays = fields["weight_limbs"], fields["input_limbs"], {}
    if fields["balance"] is not None:
        arrays["balance"] = fields["balance"]
    if (weights, inputs) != (WHOLE, WHOLE):
        arrays["limbs"] = np.array([*weights, inputs.count, fields["input_bound"]], np.int64)
    if fields["noise_share"] != 1:
        arrays["noise"] = np.array([fields["noise_share"]], np.float64)
    return arrays | ({"regrouped": np.ones(1, np.uint8)} if fields["regrouped"] else {})


def read_fields(
    facts: LayerFacts, arrays: Mapping[str, Array], link: Link | None = None
) -> dict[str, Any]:
    """With no `link`, the layer as it was exported, for a report."""
    served, subject = facts.geometry, f"layer '{inert(facts.name, limit=200)}'"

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
    weights, inputs, bound = WHOLE, WHOLE, facts.input_bound
    if "limbs" in arrays:
        *numbers, count, bound = stored("limbs", "int64", 4).tolist()
        weights, inputs = Limbs(*numbers), Limbs.of(bound, count)
        if not (count > 0 and 0 < bound <= 2**32 and _fit(facts, weights, inputs, bound)):
            raise FormatError(f"the client half's limbs do not fit {subject}. {REMEDY}")
    elif link is not None:  # inputs can be split with no word to the server, and to the same result
        bounds = facts.output_bound, bound, link.max_bound
        inputs = cheapest_split(served, facts.weight_bits, *bounds, weights_too=False).inputs
    geometry = weights.narrowed(served)
    fields |= {"geometry": geometry, "input_bound": bound, "regrouped": "regrouped" in arrays}
    fields |= {"weight_limbs": weights, "input_limbs": inputs}
    if link is not None and link.compact is not None and link.compact.verify:
        if "commitments" not in arrays:
            raise UnsupportedError(
                f"verify=True needs commitments, and the bundle has none for {subject}. Ask "
                "its owner to export it with commit=True (--commit)."
            )
        shape = input_features(served), served.taps, POINT_BYTES
        fields["commitments"] = stored("commitments", "uint8", *shape)
    if "balance" in arrays:
        fields["balance"] = stored("balance", "float64", input_features(served))
    if "noise" in arrays:
        fields["noise_share"] = stored("noise", "float64", 1).item()
    return fields | {"scale": stored("scales", "float64", geometry.channel_shape[0])}


def _fit(facts: LayerFacts, weights: Limbs, inputs: Limbs, bound: int) -> bool:
    in_a_group = facts.geometry.channel_shape[0] // group_count(facts.geometry)
    split = (limbs for limbs in (weights, inputs) if limbs != WHOLE)
    return (
        all(min(limbs) > 1 and math.prod(limbs) <= _WIDEST for limbs in split)
        and in_a_group % weights.count == 0
        and inputs.bound(bound) == facts.input_bound
    )
