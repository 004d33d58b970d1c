"""Fuzz targets for the command line's data files."""

import io
import re
from pathlib import Path

import numpy as np

from pcmm_torch._data.matrix_market import parse_matrix_market
from pcmm_torch._data.sources import read_numbers
from pcmm_torch._data.text import CsvOptions

from .mutation import mutate_bytes
from .target import Target

NUMERALS = b"0 1 -1 . , e E + 1e999 1e-999 nan inf 000 2147483648 99999999999999999999 _".split()


class Tables(Target):
    """A table that is read has lost no row of numbers, and a plain cell has its plain value."""

    seeds = (
        b"1,2,3\n4,5,6\n",
        b"a;b\r\n1,5;-2\r\n\r\n3,25;1.000,5\r\n",
        b'Readings\n\n"x, m",y\n"1,5",2\n3,4e2\n',
        b"sep=|\n1|2.5\r3|4",
        b"\xef\xbb\xbf1 2\n3   4\n",
        "t\tu\n1\t\N{MINUS SIGN}2\n".encode("utf-16"),
    )

    def mutate(self, data, rng):
        marks = [bytes([mark]) for mark in b",;\t |\r\n\n\"'#x\0\x0b\x0c\x1c\x85\xa0"]
        wide = [text.encode() for text in "\ufeff\u2028\xa0\N{MINUS SIGN}²٣"]
        return mutate_bytes(data, rng, [*NUMERALS, *marks, *wide, b'""', b"sep=;\n"])

    def check(self, data):
        found = read_numbers(data, Path("table.csv"), CsvOptions())
        if (table := found.table) is None:  # it has become a file of another kind
            return
        assert found.values.shape == (len(table.lines), len(table.columns))
        assert found.values.dtype.kind != "f" or np.isfinite(found.values).all()
        if not re.fullmatch(rb"[ !#-~\t\r\n]*", data) or b"sep=" in data.lower():
            return  # the oracle below knows only ASCII without quotes
        lines = dict(enumerate(re.split(r"\r\r\n|\r\n|\r|\n", data.decode()), 1))
        numeric = [number for number, line in lines.items() if re.search("[0-9]", line)]
        assert table.lines == [number for number in numeric if number >= table.lines[0]]
        for number, row in zip(table.lines, found.values.tolist(), strict=True):
            cells = re.split("[,;\t]", lines[number])
            if len(cells) == len(row) and all(re.fullmatch(r"-?[0-9]{1,15}", c) for c in cells):
                assert row == [int(cell) for cell in cells]


class Arrays(Target):
    """An .npy or .npz file that is read holds finite numbers, and a matrix has valid indices."""

    def __init__(self, folder):
        super().__init__(folder)
        self.seeds = [
            b"%%MatrixMarket matrix coordinate integer general\n% note\n2 3 2\n1 1 5\n2 3 -7\n",
            b"%%MatrixMarket matrix coordinate pattern symmetric\n2 2 1\n2 1\n",
            b"%%MatrixMarket matrix array real general\n2 1\n1.5\n-2e3\n",
        ]
        for save in (np.save, np.savez, np.savez_compressed):
            for array in (np.arange(6, dtype=np.int16).reshape(2, 3).T, np.float32([0.5])):
                save(file := io.BytesIO(), array)
                self.seeds.append(file.getvalue())

    def mutate(self, data, rng):
        words = b"( ) ' [ ] O S0 U1 V c16 M8 > True skew- complex hermitian array %".split()
        token = rng.choice([*NUMERALS, *words, b"\n", b" ", b"\0", b"\xff"])
        if rng.random() < 0.7:  # in place, since these formats state their lengths
            start = rng.randint(0, len(data))
            return data[:start] + token + data[start + len(token) :]
        return mutate_bytes(data, rng, [token])

    def check(self, data):
        if data.startswith(b"%%"):
            matrix = parse_matrix_market(data, "the matrix")
            matrix.check_format(full_check=True)
        else:
            assert np.isfinite(read_numbers(data, Path("data.npy"), CsvOptions()).values).all()
