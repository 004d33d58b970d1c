"""One matrix-vector product over TFHE: by plan, by thread count, and beside EC-ElGamal.

Needs `make tfhe`.
"""

import time

import torch

import pcmm_torch as pcmm
from pcmm_torch import tfhe

from .harness import median_seconds, parser, report


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--shape", type=int, nargs=2, default=[8, 16], metavar=("M", "N"))
    arguments.add_argument("--weight-bits", type=int, default=4)
    arguments.add_argument("--bits", type=int, default=4, help="digits of each input")
    options = arguments.parse_args()

    torch.manual_seed(0)
    largest_weight, largest = 2 ** (options.weight_bits - 1) - 1, 2**options.bits - 1
    w = torch.randint(-largest_weight, largest_weight + 1, options.shape)
    values = torch.randint(-largest, largest + 1, (options.shape[1],))
    key = tfhe.SecretKey.generate()
    ev = key.evaluation_key()
    ev.sign(key.encrypt(1))  # unpacks the key
    x = key.encrypt(values, bits=options.bits)
    core_x = pcmm.SecretKey.generate().public_key.encrypt(values, max_abs=largest)

    rows = []
    for method, threads in [("schoolbook", 2), ("auto", 2), ("auto", 1)]:
        torch.set_num_threads(threads)
        plan = pcmm.Plan.compile(w, method=method)
        core_seconds = median_seconds(lambda plan=plan: plan @ core_x)
        before, start = ev.bootstraps, time.perf_counter()
        result = ev.matmul(plan, x)
        seconds = time.perf_counter() - start
        if not torch.equal(key.decrypt(result), w @ values):
            raise SystemExit(f"the product by {method} is wrong")
        rows.append(
            {
                "method": method,
                "threads": threads,
                "additions": plan.additions,
                "bootstraps": ev.bootstraps - before,
                "tfhe_seconds": seconds,
                "elgamal_seconds": core_seconds,
                "times_slower": seconds / core_seconds,
            }
        )
    schoolbook, two, one = (row["tfhe_seconds"] for row in rows)
    ratios = {"auto_over_schoolbook": schoolbook / two, "two_threads_over_one": one / two}
    title = "{} × {} weights of {} bits, inputs of {} digits"
    title = title.format(*options.shape, options.weight_bits, options.bits)
    report(options, {title: rows, "Speed-ups": [ratios]})


if __name__ == "__main__":
    main()
