"""Paillier beside `phe`: a 128 × 784 layer of signed 8-bit weights, one key, one thread.

Encryption is timed on a sample and extrapolated. The other phases run in full, and both results
are checked. Evaluation leaves out re-randomisation on both sides; that has its own row.
"""

import numpy as np
import torch

import pcmm_torch as pcmm
from pcmm_torch import paillier
from pcmm_torch.cli.bench.workloads import Stopwatch

from .harness import Row, parser, report

SAMPLE = 32


def compare(bits: int, outputs: int, inputs: int) -> list[Row]:
    rng = np.random.default_rng(0)
    weights, x = rng.integers(-127, 128, (outputs, inputs)), rng.integers(-127, 128, inputs)
    expected = (weights @ x).tolist()
    key = paillier.SecretKey.generate(bits=bits)
    phe_key, plan = key.to_phe(), pcmm.Plan.compile(weights)
    ours, theirs = Stopwatch(), Stopwatch()

    sample = x[:SAMPLE].tolist()
    with ours("encrypt"):
        key.public_key.encrypt(sample, max_abs=127)
    with theirs("encrypt"):
        numbers = [phe_key.public_key.encrypt(value) for value in sample]
    # Plain offsets turn the sample into a full-sized ciphertext for every input, for both sides.
    numbers = [
        numbers[index % SAMPLE] + (value - sample[index % SAMPLE])
        for index, value in enumerate(x.tolist())
    ]
    enc, rows = paillier.from_phe(numbers, max_abs=127), weights.tolist()

    with ours("evaluate"):
        product = plan @ enc
    with theirs("evaluate"):
        sums = [sum(n * w for n, w in zip(numbers, row, strict=True) if w) for row in rows]
    with ours("re-randomise"):
        product.to_bytes()
    with theirs("re-randomise"):
        for total in sums:
            total.obfuscate()
    with ours("decrypt"):
        our_result = key.decrypt(product).tolist()
    with theirs("decrypt"):
        their_result = [phe_key.decrypt(total) for total in sums]
    if not our_result == their_result == expected:
        raise AssertionError("a result differs from the integer product")

    for watch in (ours, theirs):
        watch.seconds["encrypt"] *= inputs / len(sample)
    return [
        {
            "phase": phase,
            "pcmm_seconds": seconds,
            "phe_seconds": theirs.seconds[phase],
            "speed-up": theirs.seconds[phase] / seconds,
            "extrapolated": phase == "encrypt" and inputs > SAMPLE,
        }
        for phase, seconds in ours.seconds.items()
    ]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--bits", type=int, default=3072, help="the size of the modulus")
    arguments.add_argument("--shape", type=int, nargs=2, default=(128, 784), metavar="N")
    options = arguments.parse_args()
    torch.set_num_threads(1)
    title = "{} × {} layer, {}-bit key".format(*options.shape, options.bits)
    report(options, {title: compare(options.bits, *options.shape)})


if __name__ == "__main__":
    main()
