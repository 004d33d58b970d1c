"""Estimates a Raspberry Pi 5's field arithmetic with llvm-mca. Nothing here runs on a Pi.

It needs aarch64-linux-gnu-g++ and llvm-mca-19. Asked for the Pi's Cortex-A76, llvm-mca uses the
older A57's model, so the Neoverse N1 stands in: it is of the A76's family. That model gives `umulh`
3 cycles where the core takes 4, which is added back. An addition is counted as its products
alone, so the true time is longer. On P-256 those are five multiplications and a squaring. On GLS254
they are two, a squaring, and the norm and five products in the subfield that a division takes.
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
# GLS254's products are inlined where they are used, so these give each a name.
PIECES = """
#include "binary/pmull.hpp"
#define PIECE extern "C" void
using F = pcmm::Pmull;
using Element = F::Element;
PIECE product(Element& r, const Element& a, const Element& b) { r = F::mul(a, b); }
PIECE square(Element& r, const Element& a) { r = F::sqr(a); }
PIECE norm(F::Half& r, const Element& a) { r = F::norm(a); }
PIECE half(F::Half& r, const F::Half& a, const F::Half& b) { r = F::Subfield::mul(a, b); }
"""
COMPILER = "aarch64-linux-gnu-g++ -std=c++20 -O3 -S -o - -I"


def output_of(command: str, *arguments: Path | str, given: str | None = None) -> str:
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
    assembly = output_of(COMPILER, CSRC, CSRC / "curve" / f"{backend}.cpp")
    names = ("8mul_into", "8sqr_into")
    product, square = (cycles(assembly, field + name) / lanes for name in names)
    return row(backend, product, square, 5 * product + square)


def estimate_pmull() -> harness.Row:
    lanes = 2
    assembly = output_of(COMPILER, CSRC, "-march=armv8-a+crypto", "-xc++", "-", given=PIECES)
    names = ("product", "square", "norm", "half")
    product, square, norm, half = (cycles(assembly, name) / lanes for name in names)
    return row("gls254-pmull", product, square, 2 * product + square + norm + 5 * half)


def row(backend: str, product: float, square: float, addition: float) -> harness.Row:
    return {
        "backend": backend,
        "cycles to multiply": product,
        "cycles to square": square,
        "ns per addition, at least": 1e9 * addition / HERTZ,
    }


def main() -> None:
    options = harness.parser(__doc__).parse_args()
    rows = [*map(estimate, FIELDS), estimate_pmull()]
    harness.report(options, {"estimated for a Pi 5": rows})


if __name__ == "__main__":
    main()
