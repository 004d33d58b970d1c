"""Looks for secrets in the time that a call takes, after dudect (Reparaz et al., 2017).

Each trial times one call on two classes of secret input, in random order, and gives Welch's t for
the two sets of times: the largest over several cuts of the slow tail. Beyond 4.5, the classes can
be told apart. The control differs in public work, and shows that this run could see a difference.
"""

import contextlib
import functools
import gc
import secrets
import time
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray

import pcmm_torch as pcmm
from pcmm_torch import _native
from pcmm_torch._client.links import Link
from pcmm_torch._client.product import Product, ServedLayer
from pcmm_torch._elgamal.compact import secret_steps, shared_generators
from pcmm_torch._elgamal.keys import curve_of
from pcmm_torch._elgamal.points import Curve
from pcmm_torch._plan.geometry import LinearGeometry
from pcmm_torch._plan.kernel import Kernel

from . import harness

BOUND = 2**24
VALUES = 64
THRESHOLD = 4.5
KEPT_SHARES = (0.5, 0.75, 0.9, 0.99)

Call = Callable[[], object]


def values(largest: int, count: int = VALUES) -> torch.Tensor:
    return torch.randint(-largest, largest + 1, (count,))


def key_of(curve: Curve, scalar: int) -> pcmm.SecretKey:
    return pcmm.SecretKey._of(curve, scalar.to_bytes(32))


def encrypting(key: pcmm.SecretKey, plain: torch.Tensor) -> Call:
    return functools.partial(key.public_key.encrypt, plain, max_abs=BOUND)


def decrypting(key: pcmm.SecretKey, plain: torch.Tensor) -> Call:
    return functools.partial(key.decrypt, encrypting(key, plain)())


@functools.cache
def identity(curve: Curve, set_up: bool) -> tuple[ServedLayer, Product]:
    link = Link(compact=set_up or "auto", curve=curve.name)
    layer = ServedLayer("identity", LinearGeometry(1, 1), 1)
    link.kernels[layer.name] = Kernel(layer.geometry, [[1]])
    return layer, link.product_for(layer, (1, 1))


def compact(curve: Curve, plain: torch.Tensor, *, set_up: bool) -> Call:
    """Masking, a product that only copies, and unmasking."""
    layer, product = identity(curve, set_up)
    return functools.partial(product, layer, plain[:, None].numpy(), BOUND)


def failing(curve: Curve, place: int) -> Call:
    """Unmasking a reply in which one point is lost. The model itself would stop at the first."""
    steps, g = secret_steps(curve), shared_generators(curve, 1).for_samples(0)
    reply, nonces = _native.mask(
        curve.job(), steps.base, g, values(BOUND)[:, None, None].numpy(), BOUND
    )
    reply[place] = 0
    logs, sources = steps.table_for(VALUES, BOUND), np.zeros((1, 1), np.int64)

    def call() -> None:
        with contextlib.suppress(_native.NoLogarithmError):
            _native.unmask(curve.job(), steps.base, logs, g, nonces, reply, sources, BOUND)

    return call


def trials(key: pcmm.SecretKey) -> dict[str, Callable[[bool], Call]]:
    """For each trial, what prepares a call of the first class (False) or of the second."""
    curve = curve_of(key)
    return {
        "encrypt: zeros, or random values": lambda second: encrypting(key, values(BOUND * second)),
        "encrypt: the same, as floats": lambda second: encrypting(
            key, values(BOUND * second).float()
        ),
        "decrypt: small values, or large": lambda second: decrypting(
            key, values(BOUND if second else 100)
        ),
        "decrypt: all zero, or all different": lambda second: decrypting(
            key, values(BOUND * second)
        ),
        "decrypt: the key 1, or random keys": lambda second: decrypting(
            key_of(curve, 1 + second * secrets.randbits(253)), values(BOUND)
        ),
        "compact: zeros, or random values": lambda second: compact(
            curve, values(BOUND * second), set_up=False
        ),
        "compact, set up: the same": lambda second: compact(
            curve, values(BOUND * second), set_up=True
        ),
        "compact: a failure at the first value, or the last": lambda second: failing(
            curve, -second
        ),
        "control: encrypt 64 values, or 65": lambda second: encrypting(
            key, values(BOUND, VALUES + second)
        ),
    }


def welch(times: NDArray[np.float64], second: NDArray[np.bool_]) -> float:
    a, b = times[~second], times[second]
    return float(abs(a.mean() - b.mean()) / np.sqrt(a.var() / len(a) + b.var() / len(b)))


def measure(what: str, prepare: Callable[[bool], Call], samples: int) -> harness.Row:
    second = np.random.default_rng().random(samples) < 0.5
    calls = [prepare(bool(which)) for which in second]
    times = np.empty(samples)
    gc.disable()
    for index, call in enumerate(calls):
        start = time.perf_counter()
        call()
        times[index] = time.perf_counter() - start
    gc.enable()
    cuts = (times <= np.quantile(times, share) for share in KEPT_SHARES)
    t = max(
        welch(times[kept], second[kept]) for kept in cuts if 1 < second[kept].sum() < kept.sum() - 1
    )
    return {
        "trial": what,
        "first_seconds": float(np.median(times[~second])),
        "second_seconds": float(np.median(times[second])),
        "t": t,
        "told apart": t > THRESHOLD,
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--samples", type=int, default=4000, help="calls timed in each trial")
    parser.add_argument("--backend", choices=harness.CURVE_OF, default=pcmm.backends()[0])
    options = parser.parse_args()
    torch.set_num_threads(1)
    with pcmm.use_backend(options.backend):
        chosen = trials(
            pcmm.SecretKey.generate(curve=harness.CURVE_OF[options.backend].name)
        ).items()
        rows = [measure(what, prepare, options.samples) for what, prepare in chosen]
    harness.report(options, {options.backend: rows})


if __name__ == "__main__":
    main()
