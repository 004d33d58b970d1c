"""Batch norm in eval mode, which is a factor and an addend for each channel."""

from typing import Any

import numpy as np

from .._io.plain import Floats, to_plain
from .arithmetic import add_plain, refined_for
from .tensor import EncryptedTensor, implements, require_encrypted, unsupported

_SHIFT_BITS = 12  # the precision of the addend, where the input holds exact integers


@implements("batch_norm")
def _batch_norm(
    input: EncryptedTensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> EncryptedTensor:
    x = require_encrypted(input, "batch_norm")
    if training or running_mean is None:
        raise unsupported("batch_norm with the batch's own statistics (call .eval() on the model)")
    if x.ndim < 2 or x.shape[1] != len(running_mean):
        raise ValueError(
            f"the input has shape {tuple(x.shape)}, but this batch norm takes "
            f"(batch, {len(running_mean)}, ...)"
        )

    def by_channel(values: Any, default: float) -> Floats:
        given = to_plain(default if values is None else values, "a batch norm's parameter").values
        return given.astype(np.float64).reshape(-1, *[1] * (x.ndim - 2))

    factor = by_channel(weight, 1) / np.sqrt(by_channel(running_var, 1) + eps)
    shift = by_channel(bias, 0) - by_channel(running_mean, 0) * factor
    # Training leaves some channels all but dead. In steps so fine, their addend would overflow.
    step = np.abs(factor) * x._scale.max()
    room = float(min(x._scheme.max_bound // 4, 2**1000))
    dead = np.abs(shift) > step * max(room, float(min(x.bound, 2**900)) * 2**10)
    scaled = x * np.where(dead, 0.0, factor)
    y = add_plain(refined_for(scaled, shift, bits=_SHIFT_BITS), shift, "float32")
    y._dtype = "float64" if x._dtype == "float64" else "float32"
    return y._marked(exact=False, normalised=True)
