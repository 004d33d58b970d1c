"""The torch front end: settles which weights of a model are encrypted, and seals them."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._client.layers import ClientLayer
from .._client.links import Link
from .._errors import UnsupportedError
from .._io.plain import peak, to_numpy
from .._io.terminal import ProgressBar, escape
from .._model.balancing import Balance
from .._model.rounding import integer_layer, is_for_tables, round_layer
from .._model.selection import DEFAULT_WEIGHT_BITS, Only, Unset, choose
from ..nn._layers import EncryptedLayer
from .cloning import loose_tensors, replacing_tensors
from .quantized import PRIORS, Prior
from .sites import Form, Site, find_sites, is_ordinary
from .surgery import seal
from .trace import trace


def choose_sites(model: nn.Module, only: Only, exclude: Only) -> tuple[list[Site], list[Site]]:
    """All the sites that could be encrypted, and those that the options choose."""
    if isinstance(only, Iterator):
        only = list(only)
    named = [only] if isinstance(only, str) else only if isinstance(only, Iterable) else ()
    sites, refusals = trace(model, find_sites(model), [n for n in named if isinstance(n, str)])
    if not sites:
        raise ValueError(f"nothing to convert: this {type(model).__name__} {_cause(model)}")
    owners = [site for site in sites for _ in site.layers]
    layers = [names for site in sites for names in site.layers]
    modules, paths = [site.module(model) for site in owners], [site.paths for site in owners]
    marks = choose(only, layers, modules, exclude, paths=paths)
    picked = {names for names, mark in zip(layers, marks, strict=True) if mark}
    chosen = [site for site in sites if picked.intersection(site.layers)]
    for site in chosen:
        if not picked.issuperset(site.layers):
            together = ", ".join(f"'{escape(names[0])}'" for names in site.layers[:4])
            more = " and others" if len(site.layers) > 4 else ""
            raise ValueError(
                f"{together}{more} share one weight, so only= and exclude= must take all or none."
            )
    if refused := [site.name for site in chosen if site.name in refusals]:
        others = ", ".join(f"'{escape(name)}'" for name in refused[1:4])
        rest = f" and {len(refused) - 4} more" if len(refused) > 4 else ""
        also = f" The same goes for {others}{rest}." if others else ""
        raise UnsupportedError(f"{refusals[refused[0]]}{also}")
    _check_no_alias(model, chosen)
    return sites, chosen


def _cause(model: nn.Module) -> str:
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        return (
            "has its layers in TorchScript, whose calls cannot be diverted. Pass the nn.Module "
            "that was scripted or traced, a torch.export program, or an ONNX file."
        )
    if any(isinstance(module, EncryptedLayer) for module in model.modules()):
        return (
            "has a secret key, and so is taken to encrypt the inputs of its layers by itself. "
            "Remove the key and those steps from it: a converted model takes them on."
        )
    for tensor, reach in loose_tensors(model):
        if isinstance(tensor, nn.Parameter):
            return (
                f"has no registered layer, but {reach.way_to(model, tensor)} a parameter. Keep "
                "layers in an nn.ModuleList or an nn.ModuleDict."
            )
    if matrices := [name for name, buffer in model.named_buffers() if buffer.dim() > 1]:
        return (
            f"multiplies by no parameter. Buffers stay plain unless only= names them, as in "
            f"only=[{escape(matrices[0])!r}]."
        )
    if names := [name for name, _ in model.named_parameters()]:
        some = ", ".join(f"'{escape(name)}'" for name in names[:3])
        return (
            f"has no parameter that is used in matrix products or convolutions alone. It has {some}"
            f"{' and others' if len(names) > 3 else ''}, and look-ups, norms and other uses of a "
            "parameter's values stay plain."
        )
    return "has no weights."


def _check_no_alias(model: nn.Module, sites: Sequence[Site]) -> None:
    """Refuse a closure over `weight.detach()`, say, which sealing the weight would not reach."""
    weights = ((site.module(model)._parameters.get(site.attribute), site) for site in sites)
    names = {w.untyped_storage().data_ptr(): s.name for w, s in weights if is_ordinary(w)}
    for tensor, reach in loose_tensors(model):
        address = tensor.untyped_storage().data_ptr() if is_ordinary(tensor) else 0
        if address and address in names:
            raise UnsupportedError(
                f"{reach.way_to(model, tensor)} a view of the weight of layer "
                f"'{escape(names[address])}', which would be used in the clear. Have the code read "
                "the layer's weight at each call, or name the layer in exclude=."
            )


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
                f"layer '{escape(site.name)}' is on the meta device and has no weights. Load "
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
