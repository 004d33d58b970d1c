"""Sparse products on real ciphertexts, between three parties."""

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pcmm_torch as pcmm
from pcmm_torch import packed
from pcmm_torch._io.container import peek
from tests.packed.parties import assert_right, exchange, integers, key_for, sent

BYTES = (127, 127)
SMALL = np.array([[0, 0, 0, 0], [3, 0, -5, 7], [0, 0, 0, 0], [0, 127, 0, 0], [1, 0, 0, -2]])


def three_parties(job, a, x, scheme="bfv"):
    return exchange(job, a, x, scheme, vector_owner=job.for_vector_owner(), server=job.for_server())


def job_for(a, max_abs=BYTES):
    return packed.SparseMatvec.from_matrix(a, max_abs=max_abs)


@pytest.mark.parametrize("name", ["arc130", "494_bus", "ca-GrQc"])
def test_the_papers_matrices_are_exact(test_data, name):
    path = test_data / "matrices" / f"{name}.mtx"
    a = scipy.sparse.csr_array(scipy.io.mmread(path))
    job, x = job_for(path, (abs(a).max(), 127)), integers(a.shape[1])
    unit = 2.0 ** -job.fraction_bits[0]
    assert unit < 2e-9 * abs(a).max() or name == "ca-GrQc"
    assert_right(three_parties(job, path, x), (a / unit).rint() @ x.numpy() * unit, "bfv")


@pytest.mark.parametrize("scheme", ["bfv", "ckks"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: SMALL,
        lambda: np.zeros((3, 4), np.int64),
        lambda: integers(1, 5000).abs().clamp(min=1).numpy(),
        lambda: scipy.sparse.eye_array(5000, 5001, k=1, dtype=np.int64),
    ],
    ids=["empty rows", "all zero", "a row past one ciphertext", "rows past one ciphertext"],
)
def test_awkward_patterns_work(make, scheme):
    a = make()
    x = integers(a.shape[1])
    assert_right(three_parties(job_for(a), a, x, scheme), a @ x.numpy(), scheme)


@pytest.mark.filterwarnings("ignore:Sparse .* tensor support is in beta", "ignore:Sparse invariant")
def test_scipy_and_torch_formats_all_fit_one_job():
    key, job, x, dense = key_for("bfv"), job_for(SMALL), integers(4), torch.tensor(SMALL)
    evaluation_key, right = key.evaluation_key(job), job.encrypt_right(x, key.public_key)
    scipy_forms = [scipy.sparse.coo_matrix(SMALL).asformat(f) for f in ("csc", "lil", "dok")]
    for a in [*scipy_forms, dense.to_sparse(), dense.float().to_sparse_csr(), dense.to_sparse(1)]:
        product = job.multiply(job.encrypt_left(a, key.public_key), right, evaluation_key)
        assert torch.equal(job.decrypt(product, key), dense @ x)


def test_repeated_entries_are_summed_without_overflow():
    a = scipy.sparse.coo_array((np.array([100, 100], np.int8), ([0, 0], [1, 1])), shape=(1, 2))
    assert three_parties(job_for(a, (200, 1)), a, [0, 1]).tolist() == [200]
    assert a.nnz == 2


@pytest.mark.parametrize(("scheme", "tolerance"), [("bfv", 1e-5), ("ckks", 1e-5)])
def test_real_values_come_back_close(scheme, tolerance):
    a, x = SMALL / 127.5, np.linspace(-1, 1, 4)
    y = three_parties(job_for(a, (1, 1.0)), a, x, scheme)
    np.testing.assert_allclose(y, a @ x, atol=tolerance)


@settings(max_examples=12)
@given(st.floats(1e-6, 1e9), st.sampled_from([1, 127, 10**6]), st.integers(1, 40))
def test_both_limbs_of_a_real_matrix_are_exact_at_their_extremes(limit, largest, terms):
    job = job_for(np.full((4, terms), 0.5), (limit, largest))
    unit, low = 2.0 ** -job.fraction_bits[0], 2 ** job._ranges._limb_bits(0, job.fraction_bits[0])
    a = np.outer([limit, -limit, unit * low / 2, -unit * low / 2], np.ones(terms))
    x = np.full(terms, largest)
    expected = np.rint(a / unit).astype(np.int64) @ x * unit
    assert three_parties(job, a, x).tolist() == expected.tolist()


def test_whole_numbers_that_could_wrap_are_refused_not_rounded():
    a = (SMALL * 1e5).astype(int)
    with pytest.raises(pcmm.RangeError, match="sum of 3 products"):
        job_for(a, (1.27e7, 127)).encrypt_left(a, key_for("bfv").public_key)


def test_a_job_does_not_show_whether_the_values_are_whole():
    for max_abs in [(127, 127), (127.0, 127)]:
        assert repr(job_for(SMALL / 1, max_abs).max_abs) == repr(
            job_for(SMALL / 7, max_abs).max_abs
        )


def test_a_value_out_of_range_is_placed_by_its_row_and_column():
    a = np.array([[0, 1, 0], [0, 0, 4375]])
    with pytest.raises(pcmm.RangeError, match=r"a value at index \[1, 2\] that is over"):
        job_for(a).encrypt_left(a, key_for("bfv").public_key)


def test_a_job_takes_new_values_within_its_pattern_only():
    job, fewer = job_for(SMALL), SMALL * (SMALL > 0)
    assert three_parties(job, fewer, [1, 1, 1, 1]).tolist() == fewer.sum(axis=1).tolist()
    with pytest.raises(ValueError, match=r"value at \(0, 0\), outside"):
        job.encrypt_left(SMALL + np.eye(5, 4), key_for("bfv").public_key)
    with pytest.raises(ValueError, match=r"needs \(5, 4\)"):
        job.encrypt_left(SMALL.T, key_for("bfv").public_key)
    with pytest.raises(ValueError, match=r"needs \(4,\)"):
        job.encrypt_right(integers(5), key_for("bfv").public_key)


def test_each_party_gets_only_what_it_needs():
    job, key = job_for(SMALL), key_for("bfv")
    vector_owner, server = sent(job.for_vector_owner()), sent(job.for_server())
    assert set(peek(server.to_bytes()).names) == {"chunks"}
    assert set(peek(vector_owner.to_bytes()).names) == {"chunks", "column_index"}
    with pytest.raises(pcmm.UnsupportedError, match="column indices, which the server's view"):
        server.encrypt_right(integers(4), key.public_key)
    with pytest.raises(pcmm.UnsupportedError, match="row order, which the vector owner's view"):
        vector_owner.encrypt_left(SMALL, key.public_key)


def test_a_vector_ordered_for_another_pattern_is_refused():
    key, job, other = key_for("bfv"), job_for(SMALL), job_for(SMALL[:, ::-1])
    left = job.encrypt_left(SMALL, key.public_key)
    right = other.encrypt_right(integers(4), key.public_key)
    with pytest.raises(pcmm.KeyMismatchError, match="another job"):
        job.multiply(left, right, key.evaluation_key(job))
