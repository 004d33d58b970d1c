"""Times each method on one of the paper's square products, and checks what it computed."""

import functools
from typing import NamedTuple

import numpy as np

import pcmm_torch as pcmm
from pcmm_torch import _native
from pcmm_torch._elgamal.points import P256, ElGamal
from pcmm_torch._plan.scheme import Layout
from pcmm_torch.cli.bench.survey import pi5_seconds, unsigned_weights
from pcmm_torch.cli.bench.workloads import Matrix, inputs

from .. import harness
from . import baselines
from .counts import strassen_additions

# The ciphertext additions that are run, about a second's worth, before the rest is extrapolated.
MIRACL_ADDITIONS = 500_000
OUR_ADDITIONS = 5_000_000
LARGEST_STRASSEN = 32

# A fixed key serves, as nothing here is secret.
SECRET_KEY = (1).to_bytes(32)
SCHEME = ElGamal.of_secret(P256, SECRET_KEY)


class Timing(NamedTuple):
    seconds: float
    extrapolated: bool


def run_seconds(program: _native.Program, backend: str, values: Matrix, expected: Matrix) -> float:
    def layout(matrix: Matrix) -> Layout:
        rows, columns = matrix.shape
        return np.arange(rows) * columns, np.arange(columns)

    source = SCHEME.encrypt(values, int(abs(values).max()))
    target = np.zeros((*expected.shape, 2, 8), np.uint64)
    with pcmm.use_backend(backend):
        seconds = harness.median_seconds(
            lambda: SCHEME.run(program, source, layout(values), target, layout(expected)),
            budget=0.2,
        )
    if not np.array_equal(SCHEME.decrypt(SECRET_KEY, target, int(abs(expected).max())), expected):
        raise ArithmeticError(f"a product of shape {expected.shape} is wrong on {backend}")
    return seconds


def by_columns(program: _native.Program, weights: Matrix, backend: str, additions: int) -> Timing:
    """The time for a square input, from as many of its columns as take `additions`."""
    size = weights.shape[1]
    affordable = max(additions // program.additions, 1)
    columns = min(size, 2 ** (affordable.bit_length() - 1))
    values = inputs(size, columns)
    seconds = run_seconds(program, backend, values, weights @ values)
    return Timing(seconds * size / columns, columns < size)


def schoolbook(size: int, bits: int) -> Timing:
    rows = min(size, MIRACL_ADDITIONS // (2 * bits * size))
    weights = unsigned_weights(rows, size, bits)
    part = by_columns(baselines.schoolbook(weights, bits), weights, "miracl", MIRACL_ADDITIONS)
    return Timing(part.seconds * size / rows, part.extrapolated or rows < size)


@functools.cache
def strassen(size: int, bits: int) -> Timing:
    if size > LARGEST_STRASSEN:
        # Table 6 leaves out that sums of weights widen at each level, so this errs in its favour.
        growth = strassen_additions(size, bits) / strassen_additions(LARGEST_STRASSEN, bits)
        return Timing(strassen(LARGEST_STRASSEN, bits).seconds * growth, True)
    weights, values = unsigned_weights(size, size, bits), inputs(size, size)
    flat = values.reshape(-1, 1), (weights @ values).reshape(-1, 1)
    return Timing(run_seconds(baselines.strassen(weights, bits), "miracl", *flat), False)


def cussen(size: int, bits: int) -> Timing:
    weights = unsigned_weights(size, size, bits)
    return by_columns(baselines.cussen(weights, bits), weights, "miracl", MIRACL_ADDITIONS)


def ours(size: int, bits: int) -> Timing:
    """With the time to compile, which the paper's methods are spared."""
    weights = unsigned_weights(size, size, bits)
    compile_plan = functools.partial(_native.Program.from_dense, weights, "auto")
    run = by_columns(compile_plan()[0], weights, P256.backend(), OUR_ADDITIONS)
    return run._replace(seconds=run.seconds + harness.median_seconds(compile_plan, budget=0.05))


def timings(size: int, bits: int) -> harness.Row:
    methods = {f.__name__: f(size, bits) for f in (schoolbook, strassen, cussen, ours)}
    return {
        "t": bits,
        "n": size,
        **{f"{name}_seconds": timing.seconds for name, timing in methods.items()},
        "our_backend": P256.backend(),
        "paper_cussen_pi5_seconds": pi5_seconds(size, bits),
        "extrapolated": [name for name, timing in methods.items() if timing.extrapolated],
    }
