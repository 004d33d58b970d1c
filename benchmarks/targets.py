"""The project's speed and memory targets, each beside what this machine measures.

One thread, unless a row says two. A time target is set for `ifma`, and a few for other backends
too; the rest are shown with no target. Comparisons with peers are in `benchmarks.peers`.
"""

import functools
import multiprocessing
import re
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from threading import Barrier

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric import ec

import pcmm_torch as pcmm
from pcmm_torch import _native
from pcmm_torch.cli.bench.survey import Product
from pcmm_torch.cli.bench.workloads import WORKLOADS, signed_weights

from . import harness, memory

# (rows, columns, bits): the additions per weight that a prototype of the best planner counted.
PROTOTYPE_ADDITIONS = {
    (128, 784, 4): 0.66,
    (128, 784, 8): 1.16,
    (128, 128, 8): 1.21,
    (512, 512, 4): 0.52,
    (512, 512, 8): 0.94,
    (512, 512, 16): 1.69,
    (10, 128, 8): 2.12,
    (8, 25, 8): 2.33,
    (10000, 384, 4): 0.35,
}
OVER_MIRACL = {"ifma": 30, "avx2": 7, "portable": 4}
CUSSEN_OVER_MIRACL = {"ifma": 20, "portable": 3}
TURNS = 3
FRESH_PROCESS = multiprocessing.get_context("spawn")

Rows = Iterator[harness.Row]


def row(
    what: str,
    backend: str,
    measured: float,
    *,
    least: float | None = None,
    most: float | None = None,
) -> harness.Row:
    target, met = None, None
    if least is not None:
        target, met = f">= {least:.3g}", measured >= least
    if most is not None:
        target, met = f"<= {most:.3g}", measured <= most
    return {"what": what, "backend": backend, "measured": measured, "target": target, "met": met}


def on_ifma(backend: str, target: float) -> float | None:
    return target if backend == "ifma" else None


def product(workload: str, method: str = "auto") -> Product:
    rows, inner, columns = WORKLOADS[workload]
    return Product(signed_weights(rows, inner), columns, method=method)


def addition_seconds(timed: Product, backend: str, budget: float = 0.5) -> float:
    with pcmm.use_backend(backend):
        return timed.seconds(budget) / timed.point_additions


def in_turns(calls: Sequence[Callable[[], float]]) -> list[float]:
    """Each call's median result. They alternate, so a slow spell of the machine falls on all."""
    turns = [[call() for call in calls] for _ in range(TURNS)]
    return [statistics.median(results) for results in zip(*turns, strict=True)]


def plans(_: list[str]) -> Rows:
    """additions per weight, which are the same on every machine"""
    for (rows, columns, bits), prototype in PROTOTYPE_ADDITIONS.items():
        weights = signed_weights(rows, columns, bits)
        auto, cussen = (
            pcmm.Plan.compile(weights, method=method).additions / weights.size
            for method in ("auto", "cussen")
        )
        what = f"additions per weight, {rows} × {columns}, t = {bits} (cussen: {cussen:.3g})"
        yield row(what, "any", auto, most=min(1.05 * prototype, cussen))


def sparse(_: list[str]) -> Rows:
    """what zero weights save"""
    dense = signed_weights(512, 512)
    thinned = dense * (np.random.default_rng(2).random(dense.shape) < 0.1)
    share = pcmm.Plan.compile(thinned).additions / pcmm.Plan.compile(dense).additions
    yield row("90% zeros over dense additions, 512 × 512", "any", share, most=0.22)


def over_miracl(backends: list[str], workload: str, method: str, least: dict[str, float]) -> Rows:
    has_miracl = "miracl" in pcmm.backends()
    timed, names = product(workload, method), backends + ["miracl"] * has_miracl
    calls = [functools.partial(addition_seconds, timed, name) for name in names]
    costs = dict(zip(names, in_turns(calls), strict=True))
    for backend, seconds in costs.items():
        yield row("ns per point addition", backend, 1e9 * seconds)
    for backend in backends * has_miracl:
        speed = costs["miracl"] / costs[backend]
        yield row("speed over miracl", backend, speed, least=least.get(backend))


def square(backends: list[str]) -> Rows:
    """an addition against miracl's, at 128 × 128 × 128"""
    return over_miracl(backends, "square", "auto", OVER_MIRACL)


def cussen(backends: list[str]) -> Rows:
    """the same for one Cussen plan"""
    return over_miracl(backends, "square", "cussen", CUSSEN_OVER_MIRACL)


def layer(backends: list[str]) -> Rows:
    """the same with one column, at 128 × 784"""
    return over_miracl(backends, "layer", "auto", {"ifma": 18})


def single_point_rows(timed: Product, backend: str) -> Rows:
    job, cipher = _native.Job(backend, 1), timed.input._cipher
    rows, inner = timed.plan.shape
    results = np.zeros((2, rows, 2, 8), np.uint64)

    def seconds(width: int) -> float:
        """For the first `width` points of each ciphertext."""
        source, target = ((2 * np.arange(count), np.arange(width)) for count in (inner, rows))
        run = timed.plan._program.run
        return harness.median_seconds(
            lambda: run(job, cipher, *source, results[width - 1], *target), budget=0.3
        )

    one, two = in_turns([functools.partial(seconds, width) for width in (1, 2)])
    if not (results[:, :, 0] == (timed.plan @ timed.input)._cipher.reshape(rows, 2, 8)[:, 0]).all():
        raise ArithmeticError(f"a column of single points is wrong on {backend}")
    encoded = _native.encode(job, cipher)
    decoding = harness.median_seconds(lambda: _native.decode(job, encoded), budget=0.3)
    yield row("ns per point addition", backend, 1e9 * one / timed.plan.additions)
    yield row("one point over two", backend, one / two, most=0.6)
    yield row("us to decode a point", backend, 1e6 * decoding / (2 * inner))


def single(backends: list[str]) -> Rows:
    """a column of single points, as compact ciphertexts are, at 128 × 784"""
    timed = product("layer")
    for backend in backends:
        yield from single_point_rows(timed, backend)


def floor(backends: list[str]) -> Rows:
    """an addition against the six field multiplications that it needs, each at its best"""
    timed = product("square")
    for backend in backends:
        # The core times a multiplication by its best trial, so the addition has its best too.
        additions, multiplications = [], []
        while sum(additions) * timed.point_additions < 3:
            additions.append(addition_seconds(timed, backend, budget=0))
            multiplications.append(_native.time_multiplication(backend))
        addition, multiplication = min(additions), min(multiplications)
        yield row("ns per point addition", backend, 1e9 * addition)
        yield row("ns per field multiplication", backend, 1e9 * multiplication)
        ratio = addition / (6 * multiplication)
        yield row("addition over six multiplications", backend, ratio, most=on_ifma(backend, 1.8))


def ecdh_seconds() -> float:
    """One ECDH on P-256 by the faster of two OpenSSLs: `cryptography`'s, and the system's."""
    ours, theirs = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    seconds = harness.median_seconds(
        functools.partial(ours.exchange, ec.ECDH(), theirs.public_key())
    )
    if shutil.which("openssl"):
        command = ["openssl", "speed", "-mr", "-seconds", "1", "ecdhp256"]
        output = subprocess.run(command, capture_output=True, text=True).stdout
        if rate := re.search(r"^\+F5:\d+:256:([\d.]+):", output, re.MULTILINE):
            seconds = min(seconds, 1 / float(rate[1]))
    return seconds


def cipher(backends: list[str]) -> Rows:
    """encrypting and decrypting 4096 values, against OpenSSL's ECDH"""
    ecdh, key, bound = ecdh_seconds(), pcmm.SecretKey.generate(), 2**24
    values = torch.randint(-bound, bound + 1, (4096,), generator=torch.Generator().manual_seed(0))
    encrypt = functools.partial(key.public_key.encrypt, values, max_abs=bound)
    yield row("us per ECDH", "OpenSSL", 1e6 * ecdh)
    for backend in backends:
        with pcmm.use_backend(backend):
            decrypt = functools.partial(key.decrypt, encrypt())
            if not torch.equal(decrypt(), values):
                raise ArithmeticError(f"decryption is wrong on {backend}")
            for name, call, most in (("encrypt", encrypt, 0.1), ("decrypt", decrypt, 0.25)):
                seconds = harness.median_seconds(call, budget=3) / len(values)
                yield row(f"us to {name} a value up to 2**24", backend, 1e6 * seconds)
                yield row(f"{name} over ECDH", backend, seconds / ecdh, most=on_ifma(backend, most))


def bounds(backends: list[str]) -> Rows:
    """how decryption slows as the bound grows; there is no target"""
    key = pcmm.SecretKey.generate()
    with pcmm.use_backend(backends[0]):
        for bits, count in ((40, 64), (36, 512), (32, 4096), (28, 4096)):  # the largest table first
            values = torch.linspace(-(2**bits), 2**bits, count, dtype=torch.float64).long()
            decrypt = functools.partial(
                key.decrypt, key.public_key.encrypt(values, max_abs=2**bits)
            )
            if not torch.equal(decrypt(), values):
                raise ArithmeticError(f"decryption is wrong on {backends[0]}")
            seconds = harness.median_seconds(decrypt) / count
            yield row(f"us to decrypt a value up to 2**{bits}", backends[0], 1e6 * seconds)


def products_per_second(backend: str, workload: str, threads: int, start: Barrier) -> float:
    torch.set_num_threads(threads)
    timed = product(workload)
    with pcmm.use_backend(backend):
        start.wait()
        return 1 / timed.seconds(budget=1)


def threads(backends: list[str]) -> Rows:
    """two threads against two separate processes"""
    with FRESH_PROCESS.Manager() as shared, ProcessPoolExecutor(2, FRESH_PROCESS) as pool:

        def total_rate(backend: str, workload: str, processes: int) -> float:
            arguments = backend, workload, 2 // processes, shared.Barrier(processes)
            rates = [pool.submit(products_per_second, *arguments) for _ in range(processes)]
            return sum(rate.result() for rate in rates)

        for backend in backends:
            for workload, least in (("square", 0.9), ("layer", 0.75)):
                calls = [functools.partial(total_rate, backend, workload, n) for n in (1, 2)]
                together, apart = in_turns(calls)
                what = f"two threads over two processes, {workload}"
                yield row(what, backend, together / apart, least=on_ifma(backend, least))


def compiling(backends: list[str]) -> Rows:
    """the time and memory of a 768 × 3072 plan"""
    weights = signed_weights(768, 3072)
    seconds = harness.median_seconds(lambda: pcmm.Plan.compile(weights), budget=3)
    timed = Product(weights, 1)
    kept = timed.plan.weights.nbytes + sum(array.nbytes for array in timed.plan._program.arrays())
    yield row("seconds to compile 768 × 3072", "any", seconds)
    yield row("bytes kept per weight, 768 × 3072", "any", kept / weights.size, most=10)
    for backend in backends:
        with pcmm.use_backend(backend):
            products = seconds / timed.seconds(budget=2)
        yield row(
            "compiling over one column's product", backend, products, most=on_ifma(backend, 10)
        )


def large_product(backend: str) -> tuple[float, float | None]:
    """Seconds per point addition at 512³, and on Linux the most memory above input and output."""
    torch.set_num_threads(1)
    timed, extra = Product(signed_weights(512, 512), 512), None
    rise = memory.Rise() if memory.CAN_RESTART_PEAK else None
    start = time.perf_counter()
    with pcmm.use_backend(backend):
        timed.run()
    seconds = time.perf_counter() - start
    if rise:
        extra = rise.peak_bytes() - 512 * 512 * 128  # 128 bytes to a ciphertext
    timed.check()
    return seconds / timed.point_additions, extra


def large(backends: list[str]) -> Rows:
    """time and memory at 512 × 512 × 512"""
    small = product("square")
    for backend in backends:
        before = addition_seconds(small, backend)
        with ProcessPoolExecutor(1, FRESH_PROCESS) as pool:
            seconds, extra = pool.submit(large_product, backend).result()
        slowdown = seconds / statistics.mean([before, addition_seconds(small, backend)])
        yield row("time per addition over square's", backend, slowdown, most=on_ifma(backend, 1.25))
        if extra is not None:
            yield row("MB above input and output", backend, extra / 1e6, most=200)


SECTIONS = {
    section.__name__: section
    for section in (
        *(plans, sparse, square, cussen, layer, single, floor),
        *(cipher, bounds, threads, compiling, large),
    )
}


def main() -> None:
    parser = harness.parser(__doc__)
    fast = [backend for backend in pcmm.backends() if backend != "miracl"]
    parser.add_argument(
        "--only", nargs="+", choices=SECTIONS, default=list(SECTIONS), metavar="SECTION"
    )
    parser.epilog = "sections:\n" + "\n".join(f"  {n:11}{f.__doc__}" for n, f in SECTIONS.items())
    parser.add_argument("--backends", nargs="+", choices=fast, default=fast)
    options = parser.parse_args()
    torch.set_num_threads(1)
    tables = {name: list(SECTIONS[name](options.backends)) for name in options.only}
    absent = [backend for backend in ("ifma", "miracl") if backend not in pcmm.backends()]
    if absent:
        tables["not measured"] = [{"backend": b, "why": "it does not run here"} for b in absent]
    harness.report(options, tables)


if __name__ == "__main__":
    main()
