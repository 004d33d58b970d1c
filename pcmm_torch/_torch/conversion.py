"""`convert` and `prepare_qat`: copies of a model that run encrypted, or train through rounding."""

from itertools import islice
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack, cast, overload

import torch
from torch import nn

from .._client.links import Link
from .._client.product import Compactness
from .._io.extras import is_onnx
from .._io.files import StrPath
from .._model.balancing import Balance
from .._model.rounding import Options, choose_roundings, round_layers
from .._model.selection import Bits, Only
from .._plan.scheme import DEFAULT_CURVE
from .._tensor.keys import BaseSecretKey
from .cloning import replicate
from .draft import draft_layers, draft_module
from .onnx_module import OnnxModule
from .qat import Mark, TrainedWeight
from .quantized import PRIORS
from .sites import find_sites
from .surgery import float_model, prepare

if TYPE_CHECKING:
    from onnx import ModelProto


_Model = TypeVar("_Model", bound=nn.Module)


class _Options(TypedDict, total=False):
    weight_bits: Bits
    activation_bits: Bits
    only: Only
    exclude: Only
    balance: Balance
    method: str
    key: BaseSecretKey | None
    simulate: bool
    compact: Compactness
    curve: str


@overload
def convert(model: _Model, **options: Unpack[_Options]) -> _Model: ...
@overload
def convert(
    model: "torch.export.ExportedProgram | StrPath | ModelProto", **options: Unpack[_Options]
) -> nn.Module: ...
def convert(
    model: Any,
    *,
    weight_bits: Bits = "auto",
    activation_bits: Bits = "auto",
    only: Only = None,
    exclude: Only = None,
    balance: Balance = "auto",
    method: str = "auto",
    key: BaseSecretKey | None = None,
    simulate: bool = False,
    compact: Compactness = "auto",
    curve: str = DEFAULT_CURVE,
) -> nn.Module:
    """A copy of `model`, in eval mode, whose products with its weights run encrypted.

    The copy takes and returns plain tensors. Each converted layer rounds every sample by that
    sample's own largest value, encrypts it, applies the integer weights to the ciphertexts, and
    decrypts. Both parties are then in one process, which protects nothing: use this to measure
    accuracy and cost, and `export` to deploy.

    Args:
        model: An `nn.Module`, a `torch.export` program, or an ONNX model or the path of one.
        weight_bits: From 2 to 24, or a `{glob: bits}` mapping, whose most specific pattern wins.
            With "auto", a layer that is cheap or narrow gets 24 bits, and a large one 12.
        activation_bits: The same, from 2 to 32, for each layer's input.
        only: The layers to convert: a list of module names or glob patterns, which also choose
            all that is inside a module, or a function `(name, module) -> bool`. By default all,
            but for those whose weights the client needs anyway, such as a tied head.
        exclude: The layers to leave plain, in the same forms.
        balance: Whether to even out the columns of a layer whose features come in different
            units. With "auto", where they differ widely. The client then holds each column's
            rough size.
        method: The planner, as in `Plan.compile`.
        key: The secret key. By default a fresh one, which lives as long as the copy.
        simulate: Do the same integer arithmetic with no encryption. The results are identical.
        compact: With "auto", each value is one point and every result is checked, and a layer is
            set up, which makes it cheaper, once its inputs so far would have paid for that. True
            sets it up at first use. False sends ordinary ciphertexts, which are not checked.
        curve: Of the fresh key: "p256", which is in the standards, or "gls254", which is in none
            and is faster on most CPUs. A key that is given brings its own.
    """
    options = Options(weight_bits, activation_bits, balance, method)
    link = Link(key=key, simulate=simulate, compact=compact, curve=curve)
    if is_onnx(model):
        from .._onnx.export.draft import draft_graph

        graph = draft_graph(model, only, exclude)
        return OnnxModule(graph.bind(round_layers(graph, options, link)))
    draft = draft_module(model, only, exclude)
    return draft.bind(round_layers(draft, options, link))


def prepare_qat(
    model: _Model,
    weight_bits: Bits = "auto",
    activation_bits: Bits = "auto",
    *,
    balance: Balance = "auto",
) -> _Model:
    """A copy of `model` to fine-tune, in which each layer rounds as `convert` will round it.

    Gradients pass straight through the rounding. The copy has the model's own classes and
    `state_dict`. `convert` takes it, and uses these bits unless it is given others.

    Args:
        weight_bits, activation_bits, balance: As in `convert`. Balancing is settled here, by the
            weights that the model has now.
    """
    options = Options(weight_bits, activation_bits, balance)
    original = float_model(model)
    if not (sites := [site for site in find_sites(original) if not site.optional]):
        raise ValueError(
            f"nothing to prepare: this {type(original).__name__} has no linear, convolution or "
            "attention module."
        )
    with torch.inference_mode(False):
        fixed = prepare(original, sites)
        for module in fixed.modules():
            vars(module).pop(PRIORS, None)  # how it was rounded before has no bearing on training
        roundings = iter(choose_roundings(draft_layers(fixed, sites), [], options))
        marked: dict[int, Any] = {}
        for site in sites:
            weight, own = site.weight(fixed), tuple(islice(roundings, len(site.layers)))
            mark = Mark(site.geometry(fixed), own, site.flipped)
            values = weight.detach().clone()
            marked.setdefault(id(weight), TrainedWeight(values, weight.requires_grad, mark))
        tunable = replicate(fixed, marked)
    modes = {path: module.training for path, module in model.named_modules()}
    for path, module in tunable.named_modules():
        module.training = modes.get(path, model.training)
    return cast(_Model, tunable)
