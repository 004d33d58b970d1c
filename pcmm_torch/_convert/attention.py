"""torch's attention function, which hands itself over to a sealed weight's `__torch_function__`.

The encrypted projections are made here. torch then does all the rest by its own rules, with
identity matrices in their places, which change no value.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._client.product import rehearsal
from .sealed import SealedWeight, handles

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)
_INPUTS = {"query": "q_proj_weight", "key": "k_proj_weight", "value": "v_proj_weight"}


def _identity_for(x: Tensor) -> Tensor:
    if (observer := rehearsal.get()) is not None:
        observer.count_plain(-x.numel() * x.shape[-1])  # it is no work of the model's
    return torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)


@handles("multi_head_attention_forward")
def _attention(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    call = _SIGNATURE.bind(*args, **kwargs).arguments
    if isinstance(packed := call["in_proj_weight"], SealedWeight):
        call.update(zip(_INPUTS.values(), packed.chunk(3), strict=True))
        call.update(in_proj_weight=None, use_separate_proj_weight=True)
    if any(isinstance(call.get(weight), SealedWeight) for weight in _INPUTS.values()):
        bias, call["in_proj_bias"] = call["in_proj_bias"], None
        biases = [None] * 3 if bias is None else bias.chunk(3)
        for (name, weight), its_bias in zip(_INPUTS.items(), biases, strict=True):
            call[name] = F.linear(call[name], call[weight], its_bias)
            call[weight] = _identity_for(call[name])
    weight, bias = call["out_proj_weight"], call["out_proj_bias"]
    if not isinstance(weight, SealedWeight):
        return F.multi_head_attention_forward(**call)
    call.update(out_proj_weight=_identity_for(call["query"]), out_proj_bias=None)
    heads, scores = F.multi_head_attention_forward(**call)
    return F.linear(heads, weight, bias), scores
