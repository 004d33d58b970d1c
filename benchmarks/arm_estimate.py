"""Estimates a Raspberry Pi 5's field arithmetic with llvm-mca. Nothing here runs on a Pi.

It needs aarch64-linux-gnu-g++ and llvm-mca-19. Asked for the Pi's Cortex-A76, llvm-mca uses the
older A57's model, so the Neoverse N1 stands in: it is of the A76's family. That model gives `umulh`
3 cycles where the core takes 4, which is added back. An addition is counted as its five
multiplications and one squaring alone, so the true time is longer.
"""

import re
import subprocess
from pathlib import Path

from . import harness

CSRC = Path(__file__).parents[1] / "csrc"
HERTZ = 2.4e9
ITERATIONS = 100
# Each backend's lanes, and how the mangled name of its field begins.
FIELDS = {"neon": (4, "_ZN4pcmm7Radix29INS_7NeonIsaEE"), "portable": (1, "_ZN4pcmm8Portable")}


def output_of(command: str, *arguments: Path, given: str | None = None) -> str:
    words = [*command.split(), *arguments]
    return subprocess.run(words, input=given, stdout=subprocess.PIPE, text=True, check=True).stdout


def cycles(assembly: str, symbol: str) -> float:
    """Of one call to a function with no branch."""
    body = re.findall(rf"^{symbol}\S*:$(.*?)^\tret$", assembly, re.MULTILINE | re.DOTALL)[0]
    instructions = "\n".join(re.findall(r"^\t[a-z].*", body, re.MULTILINE))
    command = f"llvm-mca-19 -mtriple=aarch64 -mcpu=neoverse-n1 -iterations={ITERATIONS}"
    total = re.findall(r"Total Cycles: +(\d+)", output_of(command, given=instructions))[0]
    return int(total) / ITERATIONS + instructions.count("umulh")


def estimate(backend: str) -> harness.Row:
    lanes, field = FIELDS[backend]
    compiler = "aarch64-linux-gnu-g++ -std=c++20 -O3 -S -o - -I"
    assembly = output_of(compiler, CSRC, CSRC / "curve" / f"{backend}.cpp")
    names = ("8mul_into", "8sqr_into")
    product, square = (cycles(assembly, field + name) / lanes for name in names)
    return {
        "backend": backend,
        "cycles to multiply": product,
        "cycles to square": square,
        "ns per addition, at least": 1e9 * (5 * product + square) / HERTZ,
    }


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    harness.report(options, {"estimated for a Pi 5": [estimate(backend) for backend in FIELDS]})


if __name__ == "__main__":
    main()
