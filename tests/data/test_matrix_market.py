"""Reading Matrix Market files as people and programs write them."""

import bz2
import gzip

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import pcmm_torch as pcmm
from pcmm_torch._data.matrix_market import read_matrix_market

TEXT = "%%MatrixMarket matrix coordinate real general\n% café\n2 3 2\n1 1 1.5\n2 3 -2e+1\n"


def read(tmp_path, data):
    path = tmp_path / "a.mtx"
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    return read_matrix_market(path)


@pytest.mark.parametrize(
    "data",
    [
        TEXT.rstrip(),
        TEXT.replace("\n", " \r\n\r\n"),
        TEXT.replace("\n", "\r"),
        TEXT.replace(" ", "\t"),
        TEXT.upper(),
        TEXT.replace("e+1", "D+01").replace("1.5", "+1.5"),
        f"\n{TEXT}% the end\n",
        *(TEXT.encode(codec) for codec in ("utf-8-sig", "utf-16", "latin-1")),
        gzip.compress(TEXT.encode(), mtime=0),
        bz2.compress(TEXT.encode()),
    ],
    ids=range(12),
)
def test_spellings_of_one_matrix_read_alike(tmp_path, data):
    assert read(tmp_path, data).toarray().tolist() == [[1.5, 0, 0], [0, 0, -20]]


@pytest.mark.parametrize("store", [np.asarray, scipy.sparse.coo_array])
@pytest.mark.parametrize("a", [[[1, 2], [2, 0]], [[0, -2.5], [2.5, 0]], [[1, 2, 3]]], ids=str)
def test_what_scipy_writes_reads_back(tmp_path, store, a):
    scipy.io.mmwrite(tmp_path / "a.mtx", store(np.array(a)))
    matrix = read_matrix_market(tmp_path / "a.mtx")
    assert (matrix.toarray().tolist(), matrix.dtype) == (a, np.array(a).dtype)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("", "is empty"),
        ("1,2\n3,4\n", "has another start"),
        (TEXT.replace("1.5", "1,5"), "line 4 is no entry"),
        (TEXT.replace("1.5", "1 500"), "line 4"),
        (TEXT.replace("real", "integer"), "one integer value"),
        (TEXT.replace("2 3 2", "2 3"), "rows, columns and entries"),
        (TEXT.replace("2 3 2", "2 3 99999999999"), "but 2 follow"),
        (TEXT.replace("1 1 1.5", "0 1 1.5"), "entry 1.*out of bounds"),
        (TEXT.replace("general", "symmetric"), "not give the sizes of a symmetric"),
        ("%%MatrixMarket matrix coordinate pattern symmetric\n2 2 2\n1 2\n2 1\n", "lists both"),
        ("%%MatrixMarket matrix array pattern general\n1 1\n", "entries"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-9], "decompressed"),
    ],
    ids=range(12),
)
def test_a_file_that_could_be_misread_is_refused(tmp_path, data, words):
    with pytest.raises(pcmm.FormatError, match=words):
        read(tmp_path, data)


def test_complex_values_are_unsupported(tmp_path):
    with pytest.raises(pcmm.UnsupportedError, match="complex"):
        read(tmp_path, TEXT.replace("real", "complex"))


@pytest.mark.parametrize("sizes", ["0 1", "1 0", "0 0"])
def test_a_dense_matrix_with_no_values_is_refused(sizes, tmp_path):
    (tmp_path / "m.mtx").write_text(f"%%MatrixMarket matrix array real general\n{sizes}\n")
    with pytest.raises(pcmm.FormatError, match="has no values"):
        read_matrix_market(tmp_path / "m.mtx")


def test_unsigned_integers_are_read_as_far_as_int64_holds_them(tmp_path):
    text = "%%MatrixMarket matrix coordinate unsigned-integer general\n1 2 1\n1 2 {}\n"
    assert read(tmp_path, text.format(2**63 - 1)).toarray().tolist() == [[0, 2**63 - 1]]
    with pytest.raises(pcmm.FormatError, match="out of range"):
        read(tmp_path, text.format(2**63))
