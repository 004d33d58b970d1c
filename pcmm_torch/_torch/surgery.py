"""Puts sealed weights into a copy of a model, and finds them there again."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn

from .._client.layers import Layer
from .._io.terminal import escape
from .._model.draft import not_a_model
from .._model.rounding import rounded_weight
from .._pickles import pickled
from . import convolutions, products, views  # noqa: F401 (the handlers)
from .cloning import fix_derived_weights, held_tensors, replacing_tensors, replicate
from .onnx_module import OnnxModule
from .qat import unmarked
from .quantized import PRIORS, unquantized
from .sealed import SEALED, SealedWeight, check_still_sealed, show_progress
from .sites import SealedTensor, Site, is_ordinary, joined

_SECOND_NAMES = "_pcmm_second_names"
"""The attribute in which a module lists its second names for weights that are sealed elsewhere."""


def float_model(model: object) -> nn.Module:
    """`model` as a module of ordinary float layers, checked not to be converted yet."""
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    if not isinstance(model, nn.Module):
        raise not_a_model("the model must be a torch.nn.Module", model)
    if layers := client_layers(model):
        raise ValueError(
            f"the model's layer '{escape(layers[0].name)}' is converted already. Pass the original "
            "float model."
        )
    return unquantized(unmarked(uncompiled(model)))


def uncompiled(model: nn.Module) -> nn.Module:
    """The module that was given to torch.compile, if `model` is its wrapper."""
    return dict(model.named_children()).get("_orig_mod", model)


def prepare(model: nn.Module, sites: Sequence[Site]) -> nn.Module:
    """A copy of `model` in which each of `sites` holds a stored weight.

    The caller replaces those weights, so they stay in the original's memory unless something else
    in the model holds them too.
    """
    weights = [site.module(model)._parameters.get(site.attribute) for site in sites]
    others = Counter(map(id, held_tensors(model))) - Counter(map(id, weights))
    shared = {
        id(weight): nn.Parameter(weight.detach(), weight.requires_grad)
        for weight in weights
        if is_ordinary(weight) and id(weight) not in others and not weight.is_inference()
    }
    replica = replicate(model, shared)
    with replacing_tensors(replica):
        for site in sites:
            fix_derived_weights(site.module(replica))
    return replica


def seal(
    model: nn.Module, site: Site, layers: Sequence[Layer], *, like: Tensor | None = None
) -> None:
    """Replace a site's weight. The new one has the dtype and device of the old, or of `like`."""
    module, old, rest = site.module(model), site.weight(model), iter(layers)
    like = old if like is None else like
    by_form = {form: tuple(islice(rest, form.count)) for form in site.forms(model)}
    source = SealedTensor(site.name, tuple(old.shape), by_form, is_bare=not site.usual)
    weight = SealedWeight((source,), like.dtype, like.device)
    setattr(module, site.attribute, parameter := nn.Parameter(weight, old.requires_grad))
    _keep_sealed(module, site.attribute, site.name)
    if site.second_names:
        _seal_second_names(model, site, parameter)


def _seal_second_names(model: nn.Module, site: Site, weight: nn.Parameter) -> None:
    for path, module in model.named_modules():
        tables: list[dict[str, Any]] = [module._parameters, module._buffers, vars(module)]
        for table in tables:
            for attribute in [name for name in table if joined(path, name) in site.second_names]:
                table[attribute] = weight
                _keep_sealed(module, attribute, site.name)
                vars(module).setdefault(_SECOND_NAMES, []).append(attribute)


def second_names(model: nn.Module) -> dict[str, str]:
    """Where else the model holds a sealed weight, with the name of that weight's site."""
    return {
        joined(path, attribute): vars(module)[SEALED][attribute]
        for path, module in model.named_modules()
        for attribute in vars(module).get(_SECOND_NAMES, ())
    }


def _keep_sealed(module: nn.Module, attribute: str, name: str) -> None:
    if SEALED not in vars(module):
        vars(module)[SEALED] = {}
        module.register_forward_pre_hook(check_still_sealed)
        module.register_state_dict_post_hook(_save_rounded_weights)
        module.register_load_state_dict_pre_hook(_refuse_other_weights)
    vars(module)[SEALED][attribute] = name


def finish(model: nn.Module) -> None:
    """The changes that a converted model needs as a whole, once its weights are sealed."""
    _settle(model)
    show_progress(model, len(client_layers(model)))


def _settle(model: nn.Module) -> None:
    for module in model.modules():
        vars(module).pop(PRIORS, None)
        # An encoder looks at its first layer alone before it packs the batch for the fused path.
        if isinstance(module, nn.TransformerEncoder) and client_layers(module):
            module.use_nested_tensor = False


@torch.inference_mode(False)
def install(
    model: nn.Module,
    sites: Sequence[Site],
    layers: Sequence[Layer],
    dtypes: Mapping[str, torch.dtype],
) -> None:
    """Put `layers` in place of the layers of the same names, in a model that `prepare` gave."""
    by_name = {layer.name: layer for layer in layers}
    found = {names[0] for site in sites for names in site.layers}
    remedy = "Pass a model of the architecture that was converted."
    if missing := [name for name in by_name if name not in found]:
        raise ValueError(
            f"the model has no linear or convolution layer '{escape(missing[0])}'. {remedy}"
        )
    with replacing_tensors(model):
        for site in sites:
            own, size = [by_name[names[0]] for names in site.layers], site.weight(model).numel()
            if any(math.prod(form.shape) != size for form in site.others):
                raise ValueError(
                    f"layer '{escape(site.name)}' has another size in the model. {remedy}"
                )
            geometries = (form.geometry for form in site.forms(model) for _ in range(form.count))
            for layer, geometry in zip(own, geometries, strict=True):
                if layer.geometry != geometry:
                    raise ValueError(
                        f"layer '{escape(layer.name)}' is {geometry} in the model, where "
                        f"{layer.geometry} was converted. {remedy}"
                    )
            dtype = dtypes.get(site.name, site.weight(model).dtype)
            seal(model, site, own, like=torch.empty(0, dtype=dtype, device="cpu"))
    _settle(model)


def sealed_weights(model: nn.Module) -> dict[str, SealedWeight]:
    """Each sealed weight, by its first name as a parameter."""
    return {
        joined(path, name): parameter
        for path, module in model.named_modules()
        for name, parameter in module._parameters.items()
        if isinstance(parameter, SealedWeight) and name not in vars(module).get(_SECOND_NAMES, ())
    }


def client_layers(model: nn.Module) -> list[Layer]:
    """The encrypted layers, in the order of the model's modules."""
    sealed = (weight.layers for weight in sealed_weights(model).values())
    listed = (module.graph.layers for module in model.modules() if isinstance(module, OnnxModule))
    return list(dict.fromkeys(chain(*sealed, *listed)))


def plain_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Every parameter and buffer that is not sealed, under each of its names."""
    tensors = chain(
        model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    )
    return {name: tensor for name, tensor in tensors if not isinstance(tensor, SealedWeight)}


def plain_parts(model: nn.Module) -> dict[str, str]:
    """The name and kind of all that has weights and is not encrypted, bar the layers' biases."""
    parts: dict[str, str] = {}
    for path, module in model.named_modules():
        if "parametrizations" in path.split("."):
            continue
        if isinstance(module, OnnxModule):
            parts |= module.graph.plain
        own = dict(module.named_parameters(recurse=False))
        derived = dict(module.named_children()).get("parametrizations")
        own_names = [*own, *(derived._modules if derived else ())]
        if any(isinstance(parameter, SealedWeight) for parameter in own.values()):
            others = (n for n in own_names if not isinstance(own.get(n), SealedWeight))
            parts |= {joined(path, n): "Parameter" for n in others if not _is_bias(n)}
        elif not path or client_layers(module):
            parts |= {joined(path, name): "Parameter" for name in own_names}
        elif own_names or getattr(module, "weight", None) is not None:  # a buffer, or packed
            parts[path] = type(module).__name__
    return parts


def _is_bias(name: str) -> bool:
    return name in ("bias", "in_proj_bias") or name.startswith(("bias_ih", "bias_hh"))


def _own_sealed(module: nn.Module, prefix: str) -> Iterator[tuple[str, SealedWeight]]:
    """Those that a `state_dict` has."""
    for name, tensor in chain(module._parameters.items(), module._buffers.items()):
        if isinstance(tensor, SealedWeight) and name not in module._non_persistent_buffers_set:
            yield prefix + name, tensor


def _values(weight: SealedWeight) -> Tensor | None:
    """The rounded weights as floats, or None where only the evaluator has them."""
    if any(layer.kernel is None for layer in weight.layers):
        return None
    form, layers = next(iter(weight.source.layers.items()))
    blocks = [torch.from_numpy(rounded_weight(layer)).to(weight.dtype) for layer in layers]
    return form.joined(torch.stack(blocks)).reshape(weight.shape).contiguous()


@pickled
def _save_rounded_weights(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for key, weight in _own_sealed(module, prefix):
        state[key] = _values(weight)
        if state[key] is None:
            del state[key]


@pickled
def _refuse_other_weights(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let a model load its own state again, but not seem to load weights that it will ignore."""
    for key, weight in _own_sealed(module, prefix):
        if key in state:
            values = _values(weight)
            if values is None or not torch.equal(state[key].to(values), values):
                weight._refuse("take other values from a state_dict")
        state[key] = weight
