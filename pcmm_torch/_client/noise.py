"""What a client can tell of the rounding noise in a layer's results, with no weights.

Each weight is off by up to half its output's scale, evenly, which is a variance of a twelfth of its
square. The client knows just what it has rounded off the input, and takes the weights that meet
this to be a third of the largest. That gives a variance for each output of each sample.

Deep in a large network, a few huge outputs often dwarf the rest at no harm, as at a transformer's
first token. So the outputs of such an *inner* layer may be far noisier, if the whole is clear.

Any one result may be near zero by chance, and then its noise says nothing. So a result counts as
drowned only among many others that are.
"""

import math
import warnings
import weakref

import numpy as np

from .._errors import AccuracyError, AccuracyWarning
from .._io.plain import Floats
from .._io.terminal import escape
from .._plan.geometry import Array, ConvGeometry, Geometry
from .._plan.quantize import largest_integer
from .forward import Pass

FLOAT32_BITS = 24

_WEIGHT_VARIANCE = 1 / 12
_USUAL_WEIGHT = 1 / 3

# Noise over result, past which a result is drowned.
_AUTOMATIC_LIMIT = 0.025
_FLOAT32_LIMIT = 0.15  # for float32 inputs at its own width, where the float model is as far off
_INNER_LIMIT = 1.0  # with automatic bits. With others, an inner layer is judged only as a whole

_MANY = 16  # drowned values, which chance does not explain
_MANY_WHEN_WIDE = 4  # in one sample at 24 bits, where a value is drowned by chance once in 100,000
_STEADY = 8  # outputs that are faint in nearly all of as many samples

_warned: weakref.WeakSet[object] = weakref.WeakSet()


def drowning_share(bits: int, automatic: bool) -> float:
    """Whoever asks for few bits expects some noise, so more is let pass."""
    return _AUTOMATIC_LIMIT if automatic else min(max(2.0 ** (4 - bits), 0.08), 0.4)


def noise_share(integers: Array, residual: Array, steps: int, limit: float) -> float:
    """How much of the usual variance a layer's weights have, as a power of 4, from some rows.

    It is 1 unless that would risk a false alarm, as for a sparse matrix or a model's own integers.
    """
    some = slice(None, None, max(integers.size >> 16, 1))
    weights, losses = (np.square(m[some], dtype=np.float64).mean() for m in (integers, residual))
    if weights * (limit / 4) ** 2 > _WEIGHT_VARIANCE:
        return 1.0
    share = losses / steps**2 / _WEIGHT_VARIANCE
    return min(4.0 ** math.ceil(math.log(share, 4)), 1.0) if share else 0.0


def _mean_squares(values: Floats, parts: int) -> Floats:
    """Of each sample's `parts`. `np.vdot` would wake BLAS's threads, which then spin."""
    split = values.reshape(len(values), parts, -1)
    squares: Floats = np.einsum("spi,spi->sp", split, split)
    return squares / split.shape[2]


class Noise:
    """The estimate for one layer. If its bits are not `automatic`, it has a memory.

    That is the sum of the noise and of the squares of about the last `_MEMORY` results, so that
    rows which come one at a time are judged together. It would make an error depend on past calls.
    """

    _MEMORY = 256
    _DOUBT = 40  # with n values in memory, the noise must be 1 + _DOUBT / n times the limit

    def __init__(
        self,
        geometry: Geometry,
        scale: Floats,
        bits: tuple[int, int],
        input_bound: int,
        share: float,
        automatic: bool,
        is_first: bool,
    ) -> None:
        self._groups, self._automatic = geometry.groups, automatic
        self._is_wide = min(bits) >= FLOAT32_BITS
        self._is_inner = not (is_first or self._is_wide)
        self._limit = drowning_share(min(bits), automatic)
        terms = geometry.input_features * geometry.taps / self._groups
        if isinstance(geometry, ConvGeometry) and geometry.transposed:
            terms /= math.prod(geometry.stride)
        with np.errstate(all="ignore"):
            self._by_output = np.square(scale).reshape(self._groups, -1) * terms * share
        self._by_loss = (_USUAL_WEIGHT * largest_integer(bits[0]) / input_bound) ** 2
        self._noise = self._signal = self._count = 0.0

    def drowned(self, samples: Floats, lost: Floats, product: Array, result: Floats) -> Array:
        """Whether each sample's result is. `lost` is what was rounded off, times the input's bound.

        `product` is `result` with no scales or bias.
        """
        count, outputs = result.shape[:2]
        powers = _mean_squares(samples, self._groups) * _WEIGHT_VARIANCE
        powers += _mean_squares(lost, self._groups) * self._by_loss
        noise = (powers[..., None] * self._by_output).reshape(count, outputs)
        signal = _mean_squares(result, outputs)
        if not self._automatic and self._is_drowned_lately(noise, signal, result.size):
            return np.ones(count, bool)
        limit = self._limit
        if self._is_inner and noise.sum() <= signal.sum() * limit**2:
            if not self._automatic:
                return np.zeros(count, bool)
            limit = _INNER_LIMIT
        faint = noise > signal * limit**2
        if not faint.any():
            return np.zeros(count, bool)
        values = samples.reshape(count, -1)
        if self._is_wide and self._automatic and (values.astype(np.float32) == values).all():
            faint = noise > signal * _FLOAT32_LIMIT**2
        # A product of zero is likely exact, unless neither the sample nor the weights are sparse.
        # Only with automatic bits does a row of zeros show in its scale.
        judged = product.reshape(count, outputs, -1).any(2)
        if self._automatic:
            judged |= values.all(1, keepdims=True)
        judged &= np.ptp(values, axis=1, keepdims=True) > 0  # a blank sample has nothing to drown
        _, different = np.unique(powers.sum(1), return_index=True)
        return self._beyond_chance(faint & judged, judged, different, result[0, 0].size)

    def _beyond_chance(self, faint: Array, judged: Array, different: Array, places: int) -> Array:
        """The samples that have most outputs faint, or share in a fault of the whole batch.

        A sample that is repeated is no more evidence, so only the `different` ones count there.
        """
        evidence = faint.sum(1) * places
        enough = _MANY_WHEN_WIDE if self._is_wide else _MANY
        drowned = (2 * faint.sum(1) > judged.sum(1)) & (evidence >= enough)
        most_values = 3 * faint[different].sum() > 2 * judged[different].sum()
        steady = 10 * faint[different].sum(0) > 9 * max(len(different), _STEADY)
        many_outputs = steady.sum() >= max(faint.shape[1] / 4, _STEADY)
        if (most_values or many_outputs) and evidence[different].sum() >= _MANY:
            drowned |= faint.any(1)
        return np.asarray(drowned)

    def _is_drowned_lately(self, noise: Floats, signal: Floats, values: int) -> bool:
        sums = float(noise.mean()) * values, float(signal.mean()) * values
        if not sum(sums) < math.inf:
            return False
        kept = max(1 - values / self._MEMORY, 0)
        self._noise, self._signal = self._noise * kept + sums[0], self._signal * kept + sums[1]
        self._count = self._count * kept + values
        return self._noise > self._signal * self._limit**2 * (1 + self._DOUBT / self._count)


class _Drowning:
    """The layers of one pass whose results are drowned, each with a mask of its input's rows."""

    def __init__(self) -> None:
        self.layers: list[tuple[str, Array]] = []

    def __call__(self) -> None:
        names = list(dict.fromkeys(name for name, _ in self.layers))
        others = f" and of {len(names) - 1} more" if len(names) > 1 else ""
        error = AccuracyError(
            f"rounding noise drowns the result of layer '{escape(names[0], limit=200)}'{others} on "
            "this input: it is tiny beside the input's largest values. Centre and scale the "
            "model's inputs, or convert or export it with the bits that choose_bits(model, x) "
            "finds (`pcmm export --check SAMPLES --tolerance T`), or name the layer in exclude=."
        )
        masks = [rows for _, rows in self.layers]
        error.layers = tuple(names)
        if len({len(rows) for rows in masks}) == 1:
            error.rows = np.any(masks, axis=0)
        raise error


def raise_afterwards(running: Pass, name: str, rows: Array) -> None:
    """Not before the pass has ended, as a pause or an error would show at the server."""
    drowning = next((step for step in running.afterwards if isinstance(step, _Drowning)), None)
    if drowning is None:
        running.afterwards.append(drowning := _Drowning())
    drowning.layers.append((name, rows))


def warn_afterwards(running: Pass, model: object, name: str, is_balanced: bool) -> None:
    """Likewise, and once for each model."""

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

    running.afterwards.append(warn)
