"""The paper's counts (Tables 1, 2, 5 and 6) and its timed comparison (Table 9), on one thread.

Schoolbook, Strassen and Cussen run on MIRACL, as in the paper. "Ours" is the default method on the
default backend. A long product is timed on a part and scaled, and its row says so.
"""

import itertools

import torch

import pcmm_torch as pcmm
from pcmm_torch._io.terminal import ProgressBar
from pcmm_torch.cli.bench.survey import BITS, SIZES

from .. import harness
from .counts import counts
from .timings import timings


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--sizes", nargs="+", type=int, choices=SIZES, default=SIZES)
    parser.add_argument("--bits", nargs="+", type=int, choices=BITS, default=BITS)
    parser.add_argument("--counts-only", action="store_true", help="time nothing")
    options = parser.parse_args()
    if not options.counts_only and "miracl" not in pcmm.backends():
        parser.error("timing needs the miracl backend: build with cargo, or use --counts-only")

    torch.set_num_threads(1)
    cases = list(itertools.product(options.bits, options.sizes))
    tables: dict[str, list[harness.Row]] = {"counts": [counts(n, t) for t, n in cases]}
    if not options.counts_only:
        tables["times"] = []
        with ProgressBar("Timing", len(cases), unit="sizes") as bar:
            for bits, size in cases:
                tables["times"].append(timings(size, bits))
                bar.advance()
    harness.report(options, tables)


if __name__ == "__main__":
    main()
