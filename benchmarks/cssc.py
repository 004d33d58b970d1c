"""Encrypted sparse matrix times encrypted vector on BFV: CSSC, its paper, and the diagonal method.

A total is encryption, evaluation and decryption, on one thread. Memory is how far a fresh process
grows from reading the matrix to the result, keys included. The paper's figures (Gao et al., Tables
5 to 7 and A.9) are for a Xeon Silver 4114, and its memory is Python's heap, by tracemalloc.
"""

import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from benchmarks import harness
from benchmarks.memory import peak_bytes
from pcmm_torch import packed
from pcmm_torch._data.matrix_market import read_matrix_market
from pcmm_torch.cli.bench.workloads import Stopwatch
from pcmm_torch.packed._job import Job
from pcmm_torch.packed._matrix import Ranges
from pcmm_torch.packed._slots import SLOTS, Index, Machine, Packed, Role, accumulate

VECTOR_MAX = 127

# Seconds, megabytes, and ciphertexts from each client (arc130's 1.04 MB, at 0.52 MB each).
PAPER = {
    ("arc130", "cssc"): (0.25, 1.33, 2),
    ("arc130", "diagonal"): (7.52, 317.16, None),
    ("494_bus", "cssc"): (0.17, 3.08, None),
    ("ca-GrQc", "cssc"): (2.03, 232.05, None),
}


class Diagonal(Job):
    """Halevi and Shoup's method: a ciphertext to each cyclic diagonal of each square block.

    It runs on the same parameters as CSSC, less one prime, and skips diagonals that are empty.
    """

    _FORMAT = "benchmark.diagonal"
    slots = SLOTS
    mask_depth = 0

    def __init__(self, matrix: Any, ranges: Ranges) -> None:
        self._circuit, self._ranges, self.coo = self, ranges, matrix.tocoo()
        # A short vector is sent twice over, so that rotations wrap at its own length.
        self.side = max(matrix.shape) if max(matrix.shape) <= SLOTS // 2 else SLOTS
        rows, columns = self.coo.row, self.coo.col
        places = np.stack([columns // self.side, (columns - rows) % self.side, rows // self.side])
        diagonals, self.diagonal_of = np.unique(places.T, axis=0, return_inverse=True)
        self.diagonals = diagonals.tolist()
        self.bands = sorted({band for _, _, band in self.diagonals})

    def encrypt_left(self, matrix: Any, public_key: packed.PublicKey) -> packed.EncryptedMatrix:
        return self._encrypt(self.coo.data, "left", public_key)

    def encrypt_right(self, vector: Any, public_key: packed.PublicKey) -> packed.EncryptedMatrix:
        return self._encrypt(vector, "right", public_key)

    def ciphertexts(self, role: Role) -> int:
        blocks = -(-self.coo.shape[1] // self.side)
        return {"left": len(self.diagonals), "right": blocks, "product": len(self.bands)}[role]

    def spare_prime(self, role: Role) -> bool:
        return False

    def run(
        self, machine: Machine, left: Sequence[Packed], right: Sequence[Packed]
    ) -> list[Packed]:
        totals = dict.fromkeys(self.bands)
        rotated = {block: (x, 0) for block, x in enumerate(right)}
        for diagonal, (block, offset, band) in zip(left, self.diagonals, strict=True):
            x, done = rotated[block]
            rotated[block] = (x := machine.rotate(x, offset - done)), offset
            totals[band] = accumulate(machine, totals[band], machine.multiply(diagonal, x))
        return [machine.relinearize(total) for total in totals.values()]

    def _layout(self, role: Role) -> Iterator[Index]:
        if role == "left":
            for diagonal in range(len(self.diagonals)):
                entries, index = np.flatnonzero(self.diagonal_of == diagonal), np.full(SLOTS, -1)
                index[self.coo.row[entries] % self.side] = entries
                yield index
            return
        length = self.side if role == "product" else min(2 * self.side, SLOTS)
        for block in self.bands if role == "product" else range(self.ciphertexts(role)):
            index = block * self.side + np.arange(length) % self.side
            yield np.where(index < self._shape(role)[0], index, -1)

    def _shape(self, role: Role) -> tuple[int, ...]:
        shape = self.coo.shape
        return {"left": shape, "right": shape[1:], "product": shape[:1]}[role]

    def _identity(self) -> str:
        return str(self.diagonals)

    def _store(self) -> NoReturn:
        raise NotImplementedError("the baseline never leaves its process")

    _restore = _store


def measure(path: Path, method: str) -> dict[str, object]:
    before, watch = peak_bytes(), Stopwatch()
    matrix = read_matrix_market(path)
    vector = np.random.default_rng(0).integers(-VECTOR_MAX, VECTOR_MAX + 1, matrix.shape[1])
    job = packed.SparseMatvec.from_matrix(matrix, max_abs=(abs(matrix).max(), VECTOR_MAX))
    if method == "diagonal":
        job = Diagonal(matrix, job._ranges)
    key = packed.SecretKey.generate("bfv")
    with watch("keygen"):
        evaluation_key = packed.EvaluationKey.from_bytes(key.evaluation_key(job).to_bytes())
    with watch("encrypt"):
        left = job.encrypt_left(matrix, key.public_key)
        right = job.encrypt_right(vector, key.public_key)
    with watch("evaluate"):
        product = job.multiply(left, right, evaluation_key)
    with watch("decrypt"):
        found = job.decrypt(product, key).numpy()
    memory = peak_bytes() - before

    unit = 2.0 ** -job.fraction_bits[0]
    if not np.array_equal(found, (matrix / unit).rint() @ vector * unit):
        raise SystemExit(f"{method} is not exact on {path.name}")
    seconds, megabytes, ciphertexts = PAPER.get((path.stem, method), (None, None, None))
    return {
        "matrix": path.stem,
        "method": method,
        "entries": matrix.nnz,
        "total_seconds": sum(watch.seconds[x] for x in ("encrypt", "evaluate", "decrypt")),
        "paper_seconds": seconds,
        "evaluate_seconds": watch.seconds["evaluate"],
        "keygen_seconds": watch.seconds["keygen"],
        "memory_bytes": memory,
        "paper_memory_bytes": megabytes and round(megabytes * 1e6),
        "ciphertexts": list(job.cost.ciphertexts),
        "paper_ciphertexts": ciphertexts,
        "rotations": job.cost.rotations,
        "keys_bytes": len(evaluation_key.to_bytes()),
    }


def main() -> None:
    methods = ["cssc", "diagonal"]
    parser = harness.parser(__doc__)
    parser.add_argument(
        "matrices",
        nargs="+",
        type=Path,
        help="Matrix Market files; the paper's figures are known for SuiteSparse's arc130.mtx, "
        "494_bus.mtx and ca-GrQc.mtx",
    )
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    options = parser.parse_args()
    fresh = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, mp_context=fresh, max_tasks_per_child=1) as pool:
        rows = [
            pool.submit(measure, path, method).result()
            for path in options.matrices
            for method in options.methods
        ]
    harness.report(options, {"Sparse products": rows})


if __name__ == "__main__":
    main()
