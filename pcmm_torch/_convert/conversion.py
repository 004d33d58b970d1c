"""`convert`: a copy of a model whose linear and convolution layers run on ciphertexts."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar, cast

import torch
from torch import nn

from .._bundle.selection import (
    DEFAULT_ACTIVATION_BITS,
    DEFAULT_WEIGHT_BITS,
    Bits,
    Only,
    bits_for,
)
from .._client.layer import ClientLayer
from .._client.link import Link
from .._client.product import Compactness
from .._client.rounding import round_layer
from .._display.progress import ProgressBar
from .._display.terminal import inert
from .._export import is_onnx
from .._io.plain import to_numpy
from .._tensor.keys import BaseSecretKey
from .choice import choose_sites
from .replica import replacing_tensors
from .sites import Site
from .surgery import finish, float_model, prepare, seal

_Model = TypeVar("_Model", bound=nn.Module)


def convert(
    model: _Model,
    *,
    weight_bits: Bits = DEFAULT_WEIGHT_BITS,
    activation_bits: Bits = DEFAULT_ACTIVATION_BITS,
    only: Only = None,
    exclude: Only = None,
    method: str = "auto",
    key: BaseSecretKey | None = None,
    simulate: bool = False,
    compact: Compactness = "auto",
) -> _Model:
    """A copy of `model`, in eval mode, whose linear and convolution layers run encrypted.

    The copy takes and returns plain tensors. Each converted layer rounds every sample by that
    sample's own largest value, encrypts it, applies the integer weights to the ciphertexts, and
    decrypts. Both parties are then in one process, which protects nothing: use this to measure
    accuracy and cost, and `export` to deploy.

    Args:
        weight_bits: From 2 to 16, or a `{glob: bits}` mapping. The most specific pattern wins,
            and a layer that none matches has the default.
        activation_bits: The same, for each layer's input.
        only: The layers to convert: a list of module names or glob patterns, which also choose
            all that is inside a module, or a function `(name, module) -> bool`.
        exclude: The layers to leave plain, in the same forms.
        method: The planner, as in `Plan.compile`.
        key: The secret key. By default a fresh one, which lives as long as the copy.
        simulate: Do the same integer arithmetic with no encryption. The results are identical.
        compact: Whether a layer sends one point for each value and not two, after a set-up. With
            "auto" it does once its inputs so far would have paid for that. Results are identical.
    """
    link = Link(key=key, simulate=simulate, compact=compact)
    if is_onnx(model):
        from .onnx_module import convert_onnx

        rounding = {
            "weight_bits": weight_bits,
            "activation_bits": activation_bits,
            "method": method,
        }
        return convert_onnx(model, link, only=only, exclude=exclude, **rounding)
    original = float_model(model)
    sites, chosen = choose_sites(original, only, exclude)
    layers = [names for site in sites for names in site.layers]
    names = [names[0] for names in layers]
    for_weights = bits_for("weight_bits", weight_bits, layers, default=DEFAULT_WEIGHT_BITS)
    for_inputs = bits_for(
        "activation_bits", activation_bits, layers, default=DEFAULT_ACTIVATION_BITS
    )
    bits = dict(zip(names, zip(for_weights, for_inputs, strict=True), strict=True))

    with torch.inference_mode(False):  # tensors made under it could not be used outside it
        private = prepare(original, chosen)
        with replacing_tensors(private):
            _seal_all(private, chosen, link, bits, method)
        finish(private)
    return cast(_Model, private)


def _seal_all(
    model: nn.Module,
    sites: Sequence[Site],
    link: Link,
    bits: dict[str, tuple[int, int]],
    method: str,
) -> None:
    # Taken while all the weights are alive, so that equal identities mean tied weights.
    identities = [id(site.weight(model)) for site in sites]
    rounded: dict[object, ClientLayer] = {}
    with ProgressBar("Converting", sum(site.weight(model).numel() for site in sites)) as bar:
        for site, identity in zip(sites, identities, strict=True):
            weight = site.weight(model).detach()
            if weight.is_meta:
                raise ValueError(
                    f"layer '{inert(site.name)}' is on the meta device and has no weights. Load "
                    "them, then convert the model."
                )
            site.check_no_copy(model)
            forms = site.forms(model)
            blocks = ((form, *each) for form in forms for each in enumerate(form.blocks(weight)))
            layers = []
            for (name, *_), (form, index, block) in zip(site.layers, blocks, strict=True):
                bar.note(name)
                tie = (identity, form, index, bits[name])
                if twin := rounded.get(tie):
                    link.kernels[name] = link.kernels[twin.name]
                    link.residuals[name] = link.residuals[twin.name]
                    layers.append(dataclasses.replace(twin, name=name))
                else:
                    options = dict(zip(("weight_bits", "activation_bits"), bits[name], strict=True))
                    rounded[tie] = round_layer(
                        name,
                        form.geometry,
                        to_numpy(block, "a weight"),
                        link,
                        method=method,
                        **options,
                    )
                    layers.append(rounded[tie])
                if not link.simulate:
                    link.kernels[name].matrix.compiled()  # now, under the bar
                bar.advance(block.numel() if form is forms[0] else 0)
            seal(model, site, layers)
