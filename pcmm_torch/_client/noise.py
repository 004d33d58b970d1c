"""What a client can tell of the rounding noise in a layer's results, with no weights.

Each weight is off by up to half its output's scale, evenly, which is a variance of a twelfth of its
square. The client knows just what it has rounded off the input, and takes the weights that meet
this to be a third of the largest. layer.py adds up both for each call.
"""

import math
import warnings
import weakref
from typing import NamedTuple

import numpy as np

from .._errors import AccuracyWarning
from .._io.plain import Floats
from .._io.terminal import escape
from .._plan.geometry import Array, ConvGeometry, Geometry
from .._plan.quantize import group_count, input_features, largest_integer
from .forward import current_pass

_WEIGHT_VARIANCE = 1 / 12
_USUAL_WEIGHT = 1 / 3

_warned: weakref.WeakSet[object] = weakref.WeakSet()


class Tally:
    """Sums of squares over about the last `MEMORY` values of a layer's results.

    With n values, the noise must be 1 + `DOUBT` / n times the limit.
    """

    MEMORY = 256
    DOUBT = 40

    noise = signal = count = 0.0


class Noise(NamedTuple):
    """For each group, what the squares of the inputs and of their losses add to the variance.

    `limit` is the ratio of variance to squared result at which the result counts as drowned.
    """

    by_input: list[float]
    by_loss: list[float]
    limit: float
    tally: Tally


def _drowning_share(bits: int) -> float:
    """Noise over result. Whoever asks for few bits expects some noise, so more is let pass."""
    return min(max(2.0 ** (4 - bits), 0.08), 0.4)


def noise_share(integers: Array, residual: Array, steps: int, bits: int) -> float:
    """How much of the usual variance a layer's weights have, as a power of 4, from some rows.

    It is 1 unless that would risk a false alarm, as for a sparse matrix or a model's own integers.
    """
    some = slice(None, None, max(integers.size >> 16, 1))
    weights, losses = (np.square(m[some], dtype=np.float64).mean() for m in (integers, residual))
    if weights * (_drowning_share(bits) / 4) ** 2 > _WEIGHT_VARIANCE:
        return 1.0
    share = losses / steps**2 / _WEIGHT_VARIANCE
    return min(4.0 ** math.ceil(math.log(share, 4)), 1.0) if share else 0.0


def noise_of(
    geometry: Geometry,
    scale: Floats,
    weight_bits: int,
    activation_bits: int,
    input_bound: int,
    share: float,
) -> Noise:
    groups = group_count(geometry)
    terms = input_features(geometry) * geometry.taps / len(scale)
    if isinstance(geometry, ConvGeometry) and geometry.transposed:
        terms /= math.prod(geometry.stride)
    with np.errstate(all="ignore"):
        squares = np.square(scale).reshape(groups, -1).sum(1) * terms * share
        by_loss = squares * (_USUAL_WEIGHT * largest_integer(weight_bits) / input_bound) ** 2
    limit = _drowning_share(min(weight_bits, activation_bits)) ** 2
    return Noise((squares * _WEIGHT_VARIANCE).tolist(), by_loss.tolist(), limit, Tally())


def warn_once(model: object, name: str, is_balanced: bool) -> None:
    """Warn when the pass has ended, as a pause or an error before that would show at the server."""

    def warn() -> None:
        if model in _warned:
            return
        balancing = "" if is_balanced else "with balance=True (--balance on) or "
        warnings.warn(
            f"rounding noise drowns the result of layer '{escape(name, limit=200)}' on this input, "
            f"so the model's outputs may be far off. Convert or export it {balancing}with more "
            "bits: choose_bits(model, x) finds enough, as does "
            "`pcmm export --check SAMPLES --tolerance T`.",
            AccuracyWarning,
            stacklevel=1,
        )
        _warned.add(model)

    if (running := current_pass.get()) is not None:
        running.afterwards.append(warn)
