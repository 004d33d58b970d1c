"""The seconds that a forward pass would take, from a short measurement of this machine."""

import time
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from .. import _native
from .._client.links import Link
from .._client.product import ServedLayer
from .._elgamal import points
from .._elgamal.keys import SecretKey, curve_of
from .._io.limits import thread_count
from .._plan.geometry import LinearGeometry
from .._plan.kernel import Kernel
from .._tensor.keys import BaseSecretKey
from .._tensor.products import Plan

_TRIAL_SECONDS = 0.02
_TRIALS = 3
_WIDE = 16  # columns, beyond which an addition gets no cheaper
_TRIAL_LOG_BITS = 16
_TRIAL_GIANT_STEPS = 1024


Form = Literal["ordinary", "compact", "set up"]


class Request(NamedTuple):
    """One round, as counts of ciphertexts and of operations. `bound` is the reply's.

    `more_masks` are those that a convolution needs before its set-up, beyond one for each output.
    """

    inputs: int
    outputs: int
    bound: int
    additions: int
    columns: int
    form: Form = "ordinary"
    more_masks: int = 0


class Estimate(NamedTuple):
    encrypt_seconds: float
    evaluate_seconds: float
    decrypt_seconds: float
    backend: str
    threads: int


class _Rates(NamedTuple):
    """Seconds for one of each."""

    encryption: float
    narrow_addition: float
    wide_addition: float
    decryption: float
    giant_step: float


_measured: dict[object, _Rates] = {}


def estimate(key: BaseSecretKey, requests: Sequence[Request]) -> Estimate:
    """For a warm process: compiling plans, building tables and any network are left out."""
    scheme, threads = key.public_key._scheme, thread_count()
    backend = curve_of(key).backend() if isinstance(key, SecretKey) else scheme.name

    def rates_of(form: Form) -> _Rates:
        if (setting := (backend, scheme.key_bits, threads, form)) not in _measured:
            if form == "ordinary":
                _measured[setting] = _measure(key)
            else:
                _measured[setting] = _compact(key, rates_of("ordinary"), set_up=form == "set up")
        return _measured[setting]

    width = sum(2 * request.bound * request.outputs for request in requests)
    bits = points.log_bits(width, max((request.bound for request in requests), default=0))
    encrypting = evaluating = decrypting = 0.0
    for request in requests:
        rates = rates_of(request.form)
        narrowness = max(_WIDE / request.columns - 1, 0) / (_WIDE - 1)
        addition = rates.wide_addition + narrowness * (rates.narrow_addition - rates.wide_addition)
        logarithm = rates.decryption + (request.bound >> bits) * rates.giant_step
        encrypting += request.inputs * rates.encryption
        evaluating += request.additions * addition
        decrypting += request.outputs * logarithm
        if request.form == "compact":
            decrypting += request.more_masks * rates.encryption
    return Estimate(encrypting, evaluating, decrypting, backend, threads)


def _seconds_each(trial: Callable[[int], tuple[Callable[[], object], int]]) -> float:
    """`trial(size)` gives a call and its count of operations. The size doubles until it is slow.

    The least time counts, since other programs can only add to it.
    """

    def timed(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    size = 1
    while True:
        call, count = trial(size)
        if timed(call) > _TRIAL_SECONDS:
            best = min(timed(call) for _ in range(_TRIALS))
            if best > _TRIAL_SECONDS:
                return best / count
        size *= 2


def _measure(key: BaseSecretKey) -> _Rates:
    public = key.public_key
    random = np.random.default_rng(0)
    samples = public.encrypt(random.integers(-1, 2, 16), max_abs=1)

    def encryptions(count: int) -> tuple[Callable[[], object], int]:
        values = np.ones(count, np.int64)
        return lambda: public.encrypt(values, max_abs=2047), count

    def decryptions(count: int) -> tuple[Callable[[], object], int]:
        cipher = samples._picked(np.arange(count) % len(samples))
        return lambda: key.decrypt_to_numpy(cipher), count

    def additions(size: int, columns: int) -> tuple[Callable[[], object], int]:
        side = int(8 * size**0.5)
        plan = Plan.compile(random.integers(-127, 128, (side, side)))
        cipher = public.encrypt(np.ones((side, columns), np.int64), max_abs=1)
        return lambda: plan @ cipher, plan.additions * columns

    narrow = _seconds_each(lambda size: additions(size, 1))
    return _Rates(
        _seconds_each(encryptions),
        narrow,
        _seconds_each(lambda size: additions(size, _WIDE))
        if isinstance(key, SecretKey)
        else narrow,
        _seconds_each(decryptions),
        _giant_step_seconds(key) if isinstance(key, SecretKey) else 0.0,
    )


def _compact(key: BaseSecretKey, ordinary: _Rates, *, set_up: bool) -> _Rates:
    """Weights of zero cost no additions, which leaves the time for the inputs or the outputs."""

    def seconds_each(inputs: int, outputs: int) -> float:
        link = Link(key=key, compact=True if set_up else "auto")
        layer = ServedLayer("trial", LinearGeometry(inputs, outputs), 0)
        link.kernels[layer.name] = Kernel(layer.geometry, np.zeros((outputs, inputs), np.int8))
        product = link.product_for(layer, (1, inputs))

        def trial(count: int) -> tuple[Callable[[], object], int]:
            return lambda: product(
                layer, np.ones((count, inputs), np.int64), 2047
            ), count * _WIDE**2

        return _seconds_each(trial)

    return ordinary._replace(
        encryption=seconds_each(_WIDE**2, 1),
        narrow_addition=ordinary.narrow_addition / 2,
        wide_addition=ordinary.wide_addition / 2,
        decryption=seconds_each(1, _WIDE**2),
    )


def _giant_step_seconds(key: SecretKey) -> float:
    """With a table of its own, since the shared one grows with use and would hide the steps."""
    curve = curve_of(key)
    job, generator = curve.job(), points.generator_table(curve.backend())
    logs = _native.LogTable(job, generator, _TRIAL_LOG_BITS)
    cipher = key.public_key.encrypt(np.zeros(1, np.int64), max_abs=1)._cipher

    def decrypt(many: points.Ciphertexts, steps: int) -> object:
        bound = steps << _TRIAL_LOG_BITS
        return _native.decrypt(job, generator, logs, key._scalar, many, bound)

    def with_steps(steps: int) -> float:
        def trial(count: int) -> tuple[Callable[[], object], int]:
            many = cipher.repeat(count, axis=0)
            return lambda: decrypt(many, steps), count

        return _seconds_each(trial)

    return max(with_steps(_TRIAL_GIANT_STEPS + 1) - with_steps(1), 0) / _TRIAL_GIANT_STEPS
