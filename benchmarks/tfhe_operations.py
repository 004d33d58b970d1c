"""Time and bootstraps of each PARMESAN operation, beside the `tfhe` crate's radix integers.

The radix integers are signed, in the crate's default blocks of two bits. They wrap, so each is made
just wide enough for its operands and its exact result. Needs `make tfhe`, and cargo.
"""

import functools
import os
import random
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import torch

from pcmm_torch import tfhe

from .harness import Row, parser, report

MANIFEST = Path(__file__).parents[1] / "tfhe-native" / "Cargo.toml"

OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": lambda x, y: x + y,
    "sub": lambda x, y: x - y,
    "scale": lambda x, k: x * k,
    "mul": lambda x, y: x * y,
    "square": lambda x, _: x * x,
    "sign": lambda x, _: (x > 0) - (x < 0),
    "maximum": max,
    "relu": lambda x, _: max(x, 0),
    "round": lambda x, digits: (x + (1 << digits - 1)) >> digits << digits,
}
UNARY = {"square", "sign", "relu"}
PLAIN_ARGUMENTS = {"scale": 805, "round": 5}  # the paper's


def parmesan(
    key: tfhe.SecretKey, ev: tfhe.EvaluationKey, name: str, bits: int, x: int, y: int
) -> tuple[int, int, float]:
    second = y if name in PLAIN_ARGUMENTS else key.encrypt(y, bits=bits)
    arguments = [key.encrypt(x, bits=bits), *([] if name in UNARY else [second])]
    before, start = ev.bootstraps, time.perf_counter()
    result = getattr(ev, name)(*arguments)
    seconds = time.perf_counter() - start
    return key.decrypt_to_list(result), ev.bootstraps - before, seconds


def radix(
    process: subprocess.Popen[str], name: str, bits: int, x: int, y: int
) -> tuple[int, int, float]:
    assert process.stdin
    assert process.stdout
    largest = 2**bits - 1
    others = [y] if name in PLAIN_ARGUMENTS else [largest, -largest]
    widest = max(largest, *(abs(OPERATIONS[name](largest, other)) for other in others))
    print(name, widest.bit_length() + 1, x, y, file=process.stdin, flush=True)
    if not (answer := process.stdout.readline()):
        raise SystemExit("the radix program ended early; see its message above")
    value, bootstraps, seconds = answer.split()
    return int(value), int(bootstraps), float(seconds)


def compare(sides: dict[str, Callable[..., tuple[int, int, float]]], name: str, bits: int) -> Row:
    x, y = (random.randrange(1 - 2**bits, 2**bits) for _ in range(2))
    y = PLAIN_ARGUMENTS.get(name, y)
    row: dict[str, object] = {"operation": name, "bits": bits}
    times = {}
    for side, run in sides.items():
        runs = [run(name, bits, x, y)]
        while len(runs) < 3 and runs[0][2] < 1:
            runs.append(run(name, bits, x, y))
        if any(value != OPERATIONS[name](x, y) for value, _, _ in runs):
            raise SystemExit(f"{side} is wrong on {name}({x}, {y})")
        times[side] = min(seconds for _, _, seconds in runs)
        row |= {f"{side}_bootstraps": runs[0][1], f"{side}_seconds": times[side]}
    return row | {"speed_up": times["radix"] / times["parmesan"]}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--bits", type=int, nargs="+", default=[8, 16], choices=[4, 8, 16, 32])
    arguments.add_argument("--only", nargs="+", default=list(OPERATIONS), choices=OPERATIONS)
    options = arguments.parse_args()
    random.seed(0)
    threads = torch.get_num_threads()

    key = tfhe.SecretKey.generate()
    ev = key.evaluation_key()
    ev.scale(key.encrypt(1, bits=2), 3)  # unpacks the key and searches the chains
    command = ["cargo", "run", "--quiet", "--release", "--locked", "--example=radix"]
    with subprocess.Popen(
        [*command, "--features=radix", "--manifest-path", MANIFEST],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"RAYON_NUM_THREADS": str(threads)},
    ) as process:
        sides = {
            "parmesan": functools.partial(parmesan, key, ev),
            "radix": functools.partial(radix, process),
        }
        sides["radix"]("add", 2, 1, 1)  # waits for its keys
        rows = [
            compare(sides, name, bits)
            for name in options.only
            for bits in options.bits
            if name != "round" or bits > PLAIN_ARGUMENTS[name]
        ]
    report(options, {f"One operation on {threads} threads": rows})


if __name__ == "__main__":
    main()
