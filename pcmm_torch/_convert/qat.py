"""`prepare_qat`: a model that rounds as `convert` will, and can be trained through the rounding."""

from typing import Any, TypeVar, cast

import torch
from torch import nn

from .._bundle.selection import DEFAULT_ACTIVATION_BITS, DEFAULT_WEIGHT_BITS, Bits, bits_for
from .._client.balancing import Balance, check_balance
from .._client.rounding import choose_rounding, is_for_tables
from .._io.plain import to_numpy
from .._plan.geometry import Array, Geometry
from .marks import Mark, TrainedWeight
from .replica import replicate
from .sites import Site, find_sites
from .surgery import float_model, prepare
from .twins import PRIORS

_Model = TypeVar("_Model", bound=nn.Module)


def prepare_qat(
    model: _Model,
    weight_bits: Bits = DEFAULT_WEIGHT_BITS,
    activation_bits: Bits = DEFAULT_ACTIVATION_BITS,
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
    check_balance(balance)
    original = float_model(model)
    if not (sites := [site for site in find_sites(original) if not site.optional]):
        raise ValueError(
            f"nothing to prepare: this {type(original).__name__} has no linear, convolution or "
            "attention module."
        )
    layers = [names for site in sites for names in site.layers]
    bits = zip(
        bits_for("weight_bits", weight_bits, layers, default=DEFAULT_WEIGHT_BITS),
        bits_for("activation_bits", activation_bits, layers, default=DEFAULT_ACTIVATION_BITS),
        strict=True,
    )
    with torch.inference_mode(False):
        fixed = prepare(original, sites)

        def blocks(site: Site) -> list[tuple[Geometry, Array]]:
            form = site.forms(fixed)[0]
            weights = form.blocks(site.weight(fixed).detach())
            return [(form.geometry, to_numpy(block, "a weight")) for block in weights]

        for_tables = is_for_tables((block for site in sites for block in blocks(site)), balance)
        marked: dict[int, Any] = {}
        for site in sites:
            roundings = [choose_rounding(*b, next(bits), balance, for_tables) for b in blocks(site)]
            weight = site.weight(fixed)
            mark = Mark(site.geometry(fixed), tuple(roundings), site.flipped)
            marked.setdefault(
                id(weight), TrainedWeight(weight.detach(), weight.requires_grad, mark)
            )
        tunable = replicate(fixed, marked)
    modes = {path: module.training for path, module in model.named_modules()}
    for path, module in tunable.named_modules():
        module.training = modes.get(path, model.training)
        vars(module).pop(PRIORS, None)
    return cast(_Model, tunable)
