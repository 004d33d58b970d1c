"""The torch front end: settles which weights of a model are encrypted, and seals them."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise

import torch
from torch import Tensor, nn

from .._client.layers import Layer
from .._errors import UnsupportedError
from .._io.plain import to_numpy
from .._io.terminal import escape
from .._model.draft import Draft, DraftLayer, all_tied, shows_offsets
from .._model.selection import Only, choose
from ..nn._layers import EncryptedLayer
from .cloning import held, loose_tensors, replacing_tensors
from .quantized import PRIORS, Prior
from .sites import Site, find_sites, is_ordinary, joined
from .surgery import finish, float_model, prepare, seal
from .trace import trace


@torch.inference_mode(False)  # tensors made under it could not be used outside it
def draft_module(model: object, only: Only, exclude: Only) -> Draft[nn.Module]:
    """The draft's private model is a copy of `model`, which stays as it is."""
    original = float_model(model)
    sites, chosen = _choose_sites(original, only, exclude)
    private = prepare(original, chosen)
    if only is None and (tied := tied_sites(private, chosen, sites)):
        chosen = [site for site in chosen if site not in tied]
        if not chosen:
            raise all_tied(tied[0].name)
        private = prepare(original, chosen)

    @torch.inference_mode(False)
    def bind(layers: Sequence[Layer]) -> nn.Module:
        rest = iter(layers)
        with replacing_tensors(private):
            for site in chosen:
                seal(private, site, list(islice(rest, len(site.layers))))
        finish(private)
        return private

    left_out = [names for site in sites if site not in chosen for names in site.layers]
    return Draft(draft_layers(private, chosen), left_out, bind)


def draft_layers(model: nn.Module, sites: Sequence[Site]) -> list[DraftLayer]:
    """Those of `sites`, in a model that `prepare` has given."""
    leaves = [module for module in model.modules() if not list(module.children())]
    following = dict(pairwise(leaves))  # a guess, which can only cost bits where it is wrong
    return [
        dataclasses.replace(layer, has_offsets=_shows_offsets(following.get(site.module(model))))
        for site in sites
        for layer in _draft_layers(model, site)
    ]


def _shows_offsets(module: nn.Module | None) -> bool:
    mean, variance = (getattr(module, name, None) for name in ("running_mean", "running_var"))
    if not is_ordinary(mean) or not is_ordinary(variance) or mean.is_meta:
        return False
    return shows_offsets(to_numpy(mean, "a mean"), to_numpy(variance, "a variance"))


def tied_sites(model: nn.Module, sites: Sequence[Site], layers: Sequence[Site]) -> list[Site]:
    """Those of `sites` whose weight the rest of the model holds too, or has an exact copy of.

    A copy in one of the other `layers` does not count: new models have layers that are alike.
    """

    def places(some: Sequence[Site]) -> set[tuple[int, str]]:
        return {(id(site.module(model)), site.attribute) for site in some}

    own, of_layers = places(sites), places(layers)
    second_names = {name for site in sites for name in site.second_names}
    ties, copies = set(), defaultdict(list)
    for path, module in model.named_modules():
        for name, tensor in held(module):
            is_own = (id(module), name) in own or joined(path, name) in second_names
            if not is_own and is_ordinary(tensor):
                ties.add(id(tensor))
                if (id(module), name) not in of_layers and tensor.dim() > 1 and not tensor.is_meta:
                    copies[tensor.numel()].append(tensor)

    def is_tied(weight: Tensor | None) -> bool:
        if not is_ordinary(weight) or weight.is_meta:
            return False
        alike = (form.to(weight) for copy in copies[weight.numel()] for form in (copy, copy.mT))
        has_copy = any(torch.equal(form, weight) for form in alike)
        return id(weight) in ties or (has_copy and bool(weight.min() < weight.max()))

    return [site for site in sites if is_tied(dict(held(site.module(model))).get(site.attribute))]


def _choose_sites(model: nn.Module, only: Only, exclude: Only) -> tuple[list[Site], list[Site]]:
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


def _draft_layers(model: nn.Module, site: Site) -> Iterator[DraftLayer]:
    weight = site.weight(model)
    if weight.is_meta:
        raise ValueError(
            f"layer '{escape(site.name)}' is on the meta device and has no weights. Load them, "
            "then convert the model."
        )
    site.check_no_copy(model)
    prior: Prior = vars(site.module(model)).get(PRIORS, {}).get(site.attribute, Prior())
    names = iter(site.layers)
    for form in site.forms(model):
        for index, block in enumerate(form.blocks(weight.detach())):
            quantized = prior.quantized(form, index)
            yield DraftLayer(
                next(names),
                form.geometry,
                to_numpy(block, "a weight"),
                tie=(id(weight), form, index),
                quantized=quantized,
                weight_bits=prior.bits,
                trained=prior.rounding(form, index),
                regrouped=prior.regrouped or (prior.integers is not None and quantized is None),
            )
