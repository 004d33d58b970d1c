"""Rounds the chosen weights of a model's copy into layers, and seals them."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._bundle.selection import DEFAULT_WEIGHT_BITS, Unset
from .._client.balancing import Balance
from .._client.layer import ClientLayer
from .._client.link import Link
from .._client.rounding import integer_layer, is_for_tables, round_layer
from .._display.progress import ProgressBar
from .._display.terminal import inert
from .._io.plain import peak, to_numpy
from .forms import Form
from .replica import replacing_tensors
from .sites import Site
from .surgery import seal
from .twins import PRIORS, Prior


def seal_all(
    model: nn.Module,
    sites: Sequence[Site],
    link: Link,
    bits: Mapping[str, tuple[int, int]],
    method: str,
    balance: Balance,
) -> None:
    """`bits` has each layer's weight bits and activation bits."""
    for site in sites:
        if site.weight(model).is_meta:
            raise ValueError(
                f"layer '{inert(site.name)}' is on the meta device and has no weights. Load "
                "them, then convert the model."
            )
        site.check_no_copy(model)
    floats = (
        (form.geometry, to_numpy(block, "a weight"))
        for site in sites
        if _prior(model, site).integers is None
        for form, _, block in _blocks(model, site)
    )
    options = {"method": method, "balance": balance, "for_tables": is_for_tables(floats, balance)}
    # Taken while all the weights are alive, so that equal identities mean tied weights.
    identities = [id(site.weight(model)) for site in sites]
    total = sum(site.weight(model).numel() * len(site.forms(model)) for site in sites)
    rounded: dict[object, ClientLayer] = {}
    with replacing_tensors(model), ProgressBar("Converting", total) as bar:
        for site, identity in zip(sites, identities, strict=True):
            layers, prior = [], _prior(model, site)
            for (name, *_), (form, index, block) in zip(
                site.layers, _blocks(model, site), strict=True
            ):
                bar.note(name)
                tie = (identity, form, index, prior.bits, bits[name], *map(type, bits[name]))
                if twin := rounded.get(tie):
                    link.kernels[name] = link.kernels[twin.name]
                    link.residuals[name] = link.residuals[twin.name]
                    layers.append(dataclasses.replace(twin, name=name))
                else:
                    rounded[tie] = _layer(
                        name, form, index, block, prior, link, bits[name], options
                    )
                    layers.append(rounded[tie])
                if not link.simulate:
                    link.kernels[name].matrix.compiled()  # now, under the bar
                bar.advance(block.numel())
            seal(model, site, layers)


def _prior(model: nn.Module, site: Site) -> Prior:
    prior: Prior = vars(site.module(model)).get(PRIORS, {}).get(site.attribute, Prior())
    return prior


def _blocks(model: nn.Module, site: Site) -> Iterator[tuple[Form, int, Tensor]]:
    weight = site.weight(model).detach()
    for form in site.forms(model):
        yield from ((form, index, block) for index, block in enumerate(form.blocks(weight)))


def _layer(
    name: str,
    form: Form,
    index: int,
    block: Tensor,
    prior: Prior,
    link: Link,
    bits: tuple[int, int],
    options: dict[str, Any],
) -> ClientLayer:
    """A weight that has its own integers keeps them, unless the user has asked for fewer bits."""
    geometry, (weight_bits, activation_bits) = form.geometry, bits
    if prior.integers is not None and prior.scale is not None:
        # Counted as its maker does: 8 bits reach -128.
        width = max(peak(prior.integers) - 1, 1).bit_length() + 1
        by_row = prior.scale.reshape(-1, *[1] * (prior.integers.ndim - 1))
        integers, scales = (
            form.blocks(torch.tensor(array).expand(prior.integers.shape))[index].numpy()
            for array in (prior.integers, by_row)
        )
        scales = geometry.by_output(scales)
        if (scales == scales[:, :1]).all() and (
            isinstance(weight_bits, Unset) or weight_bits >= width
        ):
            own: dict[str, Any] = {"weight_bits": width, "activation_bits": activation_bits}
            scale = np.array(scales[:, 0])
            return integer_layer(
                name, geometry, integers, scale, link, method=options["method"], **own
            )
    if isinstance(weight_bits, Unset) and prior.bits not in (None, DEFAULT_WEIGHT_BITS):
        weight_bits = prior.bits or weight_bits
    if prior.trained is not None:
        usual, roundings = prior.trained
        trained = roundings[index] if form == usual else roundings[0]._replace(balance=None)
        options = options | {"trained": trained}
    return round_layer(
        *(name, geometry, to_numpy(block, "a weight"), link),
        weight_bits=weight_bits,
        activation_bits=activation_bits,
        regrouped=prior.regrouped or prior.integers is not None,
        **options,
    )
