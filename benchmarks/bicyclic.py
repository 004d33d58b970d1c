"""Products of two encrypted matrices at the bicyclic paper's sizes, beside its times and TenSEAL's.

A total is encryption, evaluation and decryption, on one thread. The paper's times (Chen et al.,
2025, Tables VI to XIII) are for CKKS on a Core i9-12900K, and BMM-III's include making its keys.
"""

import math
import time
from typing import NamedTuple

import tenseal
import torch

from benchmarks import harness
from pcmm_torch import packed
from pcmm_torch.cli.bench.workloads import Stopwatch

MAX_ABS = 127


class Case(NamedTuple):
    sizes: tuple[int, int, int]
    method: str
    paper_seconds: float | None = None
    block: tuple[int, int, int] | None = None


GROUPS = {
    "small": [
        Case((15, 16, 17), "bmm2", 0.013),
        Case((16, 19, 17), "bmm1", 0.082),
        Case((43, 45, 44), "bmm1"),
        Case((1, 785, 128), "auto"),  # one sample through an EncryptedLinear of 784 to 128
    ],
    "square": [
        Case((128, 128, 128), "block-bmm1", 7.59, (43, 45, 44)),
        Case((128, 128, 128), "strassen-bmm1", 8.31, (32, 35, 33)),
        Case((128, 128, 128), "block-bmm2", 4.40, (15, 16, 17)),
        Case((128, 131, 129), "bmm3", 11.05),
        Case((128, 128, 128), "auto", 4.40),
    ],
    "large": [Case((256, 259, 257), "bmm3", 42.90), Case((256, 259, 257), "auto", 42.90)],
    "wide": [
        Case((8, 9, 3405), "seglks", 0.63),
        Case((32, 33, 13847), "seglks", 8.24),
        Case((32, 33, 13847), "auto", 8.24),
    ],
}


def operands(sizes: tuple[int, int, int]) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    a, b = (
        torch.randint(-MAX_ABS, MAX_ABS + 1, shape, generator=generator)
        for shape in (sizes[:2], sizes[1:])
    )
    return a, b


def checked_error(found: torch.Tensor, expected: torch.Tensor, allowed: float) -> float:
    error = float((found - expected).abs().max() / expected.abs().max())
    if not error <= allowed:
        raise SystemExit(f"a product is wrong by {error:.3g} of its largest entry")
    return error


def measure(case: Case, key: packed.SecretKey) -> dict[str, object]:
    a, b = operands(case.sizes)
    job = packed.Matmul(*case.sizes, max_abs=(MAX_ABS,) * 2, method=case.method, block=case.block)
    start = time.perf_counter()
    evaluation_key = packed.EvaluationKey.from_bytes(key.evaluation_key(job).to_bytes())
    keys_seconds = time.perf_counter() - start

    runs: list[Stopwatch] = []
    while sum(sum(run.seconds.values()) for run in runs) < 1:
        runs.append(watch := Stopwatch())
        with watch("encrypt"):
            left, right = job.encrypt_left(a, key.public_key), job.encrypt_right(b, key.public_key)
        with watch("evaluate"):
            product = job.multiply(left, right, evaluation_key)
        with watch("decrypt"):
            c = job.decrypt(product, key)
    median = sorted(runs, key=lambda run: sum(run.seconds.values()))[len(runs) // 2].seconds
    return {
        "sizes": str(case.sizes),
        "method": job.method + (" (auto)" if case.method == "auto" else ""),
        "total_seconds": sum(median.values()),
        "paper_seconds": case.paper_seconds,
        "evaluate_seconds": median["evaluate"],
        "keygen_seconds": keys_seconds,
        "multiplications": job.cost.multiplications,
        "masks": job.cost.masks,
        "rotations": job.cost.rotations,
        "traffic_bytes": sum(len(x.to_bytes()) for x in (left, right, product)),
        "keys_bytes": len(evaluation_key.to_bytes()),
        "error": checked_error(c, a @ b, 0 if key.scheme == "bfv" else 1e-3),
    }


def measure_tenseal(all_sizes: list[tuple[int, int, int]]) -> list[dict[str, object]]:
    """`CKKSTensor.mm` has a ciphertext to an entry, so larger sizes are scaled from one."""
    context = tenseal.context(
        tenseal.SCHEME_TYPE.CKKS, 8192, coeff_mod_bit_sizes=[60, 40, 60], n_threads=1
    )
    context.global_scale = 2.0**40
    n, m, p = timed = GROUPS["small"][0].sizes
    a, b = (x.double() / MAX_ABS for x in operands(timed))
    watch = Stopwatch()
    with watch("encrypt"):
        left, right = (tenseal.ckks_tensor(context, x.tolist()) for x in (a, b))
    with watch("evaluate"):
        product = left.mm(right)
    with watch("decrypt"):
        c = torch.tensor(product.decrypt().tolist())
    checked_error(c, a @ b, 1e-3)

    def work(n: int, m: int, p: int) -> dict[str, int]:
        return {"encrypt": m * (n + p), "evaluate": n * m * p, "decrypt": n * p}

    each = {phase: watch.seconds[phase] / count for phase, count in work(n, m, p).items()}
    return [
        {
            "sizes": str(sizes),
            "total_seconds": math.fsum(each[phase] * k for phase, k in work(*sizes).items()),
            "estimated": sizes != timed,
        }
        for sizes in dict.fromkeys([timed, *all_sizes])
    ]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=list(GROUPS))
    parser.add_argument("--method", help="only the cases of this method, such as bmm3 or auto")
    parser.add_argument("--schemes", nargs="*", choices=("ckks", "bfv"), default=["ckks", "bfv"])
    parser.add_argument("--no-tenseal", action="store_true", help="leave out TenSEAL's matmul")
    options = parser.parse_args()
    torch.set_num_threads(1)
    cases = [case for group in options.groups for case in GROUPS[group]]
    cases = [case for case in cases if options.method in (None, case.method)]
    tables = {}
    for scheme in options.schemes:
        key = packed.SecretKey.generate(scheme)
        tables[scheme.upper()] = [measure(case, key) for case in cases]
    if not options.no_tenseal:
        tables["TenSEAL's CKKSTensor.mm"] = measure_tenseal([case.sizes for case in cases])
    harness.report(options, tables)


if __name__ == "__main__":
    main()
