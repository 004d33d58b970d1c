"""Plans against integer matmul, and their files."""

import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import pcmm_torch as pcmm
from pcmm_torch._io.container import write_container
from pcmm_torch._plan.matrix import METHODS, _is_prime, store_plan
from pcmm_torch._plan.scheme import run_program

KEY = pcmm.SecretKey.generate()
WEIGHTS = torch.tensor([[3, 0, -7], [0, 0, 0], [5, 5, -128], [1, -1, 0]])

sparse_warnings = pytest.mark.filterwarnings("ignore:Sparse:UserWarning")


def encrypt(x):
    return KEY.public_key.encrypt(x, max_abs=7)


@st.composite
def matrices(draw, side):
    largest = 2 ** (draw(st.integers(2, 16)) - 1) - 1
    shape = draw(st.tuples(st.integers(1, side), st.integers(1, side)))
    if draw(st.booleans()):  # hypothesis's own arrays are mostly one repeated value
        rng = np.random.default_rng(draw(st.integers(0, 99)))
        return torch.from_numpy(rng.integers(-largest, largest + 1, shape))
    return torch.from_numpy(draw(arrays(np.int64, shape, elements=st.integers(-largest, largest))))


@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=20)
@given(data=st.data())
def test_a_product_is_exact_even_on_repeated_opposite_and_zero_ciphertexts(backend, method, data):
    w = data.draw(matrices(5 if backend == "miracl" else 24))
    x = torch.from_numpy(data.draw(arrays(np.int64, w.shape[1], elements=st.integers(-7, 7))))
    enc = encrypt(x)
    pool, values = torch.cat([enc, -enc, 0 * enc]), torch.cat([x, -x, 0 * x])
    shape = (w.shape[1], *data.draw(st.sampled_from([(), (1,), (2,), (5,)])))
    picks = torch.from_numpy(
        data.draw(arrays(np.int64, shape, elements=st.integers(0, 3 * len(x) - 1)))
    )
    plan = pcmm.Plan.compile(w, method=method)
    assert torch.equal(KEY.decrypt(plan @ enc), w @ x)
    assert torch.equal(KEY.decrypt(plan @ pool[picks]), w @ values[picks])


@pytest.mark.parametrize("method", METHODS)
@given(w=matrices(20))
def test_the_python_runner_computes_the_product_with_the_counted_additions(method, w):
    class Integers:
        additions = 0

        def add(self, left, right):
            self.additions += len(left)
            return [a + b for a, b in zip(left, right, strict=True)]

        def negate(self, values):
            return [-value for value in values]

    plan, group = pcmm.Plan.compile(w, method=method), Integers()
    x = torch.randint(-(2**30), 2**30, w.shape[1:])
    assert [y or 0 for y in run_program(plan._program, x.tolist(), group)] == (w @ x).tolist()
    assert group.additions == plan.additions


@pytest.mark.parametrize("shape", [(3,), (3, 2), (2, 3, 4), (2, 1, 3, 2), (0, 3, 2), (3, 0)])
def test_batches_follow_torch_matmul(shape):
    x = torch.randint(-7, 8, shape)
    product = pcmm.Plan.compile(WEIGHTS) @ encrypt(x)
    assert torch.equal(KEY.decrypt(product), WEIGHTS @ x)
    assert product.bound == 138 * 7


@sparse_warnings
@pytest.mark.parametrize("layout", ["to_sparse_coo", "to_sparse_csr", "to_sparse_csc"])
def test_sparse_weights_stay_sparse_through_a_file(layout, tmp_path):
    pcmm.Plan.compile(getattr(WEIGHTS, layout)()).save(tmp_path / "plan")
    plan, x = pcmm.Plan.load(tmp_path / "plan"), torch.tensor([1, -2, 3])
    assert plan.weights.is_sparse
    assert torch.equal(plan.weights.to_dense().long(), WEIGHTS)
    assert torch.equal(KEY.decrypt(plan @ encrypt(x)), WEIGHTS @ x)


@sparse_warnings
def test_a_huge_sparse_matrix_is_never_dense_and_repeats_do_not_wrap():
    values = torch.tensor([100, 100, 4, -4], dtype=torch.int8)
    w = torch.sparse_coo_tensor([[7, 7, 9, 9], [5, 5, 1, 1]], values, (10**6, 10**5))
    plan = pcmm.Plan.compile(w)
    assert plan.weights.indices().tolist() == [[7], [5]]
    assert plan.gain == 200


@pytest.mark.parametrize("method", METHODS)
def test_the_widest_weights_and_all_zero_weights_are_exact(method, tmp_path):
    x = np.array([7, -6])
    for w in (np.array([[2**31, -(2**31)], [2**31 - 1, 1]]), np.zeros((2, 2), np.uint8)):
        pcmm.Plan.compile(w, method=method).save(tmp_path / "plan")
        assert KEY.decrypt(pcmm.Plan.load(tmp_path / "plan") @ encrypt(x)).tolist() == list(w @ x)


def test_a_plan_keeps_its_own_narrow_copy_of_the_weights():
    w = np.random.default_rng(0).integers(-127, 128, (256, 256))
    plan, expected = pcmm.Plan.compile(w), torch.tensor(w)
    w[:] = 0
    plan.weights.zero_()
    assert plan.weights.dtype == torch.int8
    assert torch.equal(plan.weights.long(), expected)
    assert sum(array.nbytes for array in store_plan(plan._matrix)[1].values()) <= 10 * w.size


def test_a_plan_survives_pickling_and_copying():
    plan = pcmm.Plan.compile(WEIGHTS, method="cussen")
    for twin in (pickle.loads(pickle.dumps(plan)), copy.deepcopy(plan)):
        assert (twin.method, twin.shape, twin.additions) == ("cussen", (4, 3), plan.additions)
        assert KEY.decrypt(twin @ encrypt([1, 1, 1])).tolist() == [-4, 0, -118, 0]


def test_progress_rises_to_its_total():
    calls = []
    plan = pcmm.Plan.compile(WEIGHTS)
    plan.matmul(encrypt(torch.ones(3, 9).long()), progress=lambda *call: calls.append(call))
    assert calls == sorted(calls)
    assert calls[-1][0] == calls[-1][1] > 0


@pytest.mark.parametrize(
    ("weights", "error", "message"),
    [
        (torch.ones(2, 2), TypeError, "EncryptedLinear.from_float"),
        ([[2**31 + 1]], pcmm.RangeError, r"index \[0, 0\] is past"),
        (np.array([[-(2**63)]]), pcmm.RangeError, "past the limit"),
        (np.ones(3, int), ValueError, r"shape \(3,\)"),
        (np.ones((0, 3), int), ValueError, r"shape is \(0, 3\)"),
    ],
)
def test_bad_weights_are_refused(weights, error, message):
    with pytest.raises(error, match=message):
        pcmm.Plan.compile(weights)


def test_bad_operands_are_refused():
    plan = pcmm.Plan.compile(WEIGHTS)
    with pytest.raises(ValueError, match="'bitplane'"):
        pcmm.Plan.compile(WEIGHTS, method="fast")
    with pytest.raises(ValueError, match=r"\(4, 3\).*\(2, 3\)"):
        plan @ encrypt(torch.ones(2, 3).long())
    with pytest.raises(TypeError, match="takes an EncryptedTensor"):
        plan @ torch.ones(3).long()
    with pytest.raises(pcmm.RangeError, match="by 8 in all"):
        plan @ KEY.public_key.encrypt([0, 0, 0], max_abs=2**40)


def load_changed(path, matrix, fields=(), **changes):
    """Load a plan whose content was changed before its checksum was made."""
    stored, content = store_plan(pcmm.Plan.compile(matrix)._matrix)
    content |= {name: change(content[name].copy()) for name, change in changes.items()}
    write_container(path / "plan", "pcmm.plan", 1, stored | dict(fields), content)
    return pcmm.Plan.load(path / "plan")


def test_a_program_that_does_not_fit_its_weights_is_refused(tmp_path):
    with pytest.raises(pcmm.FormatError, match="program for other weights"):
        load_changed(tmp_path, WEIGHTS, weights=lambda w: w + np.eye(4, 3, -3, dtype=w.dtype))
    with pytest.raises(pcmm.FormatError, match="'words' is"):
        load_changed(tmp_path, WEIGHTS, words=np.invert)
    for change in ({"indices": lambda a: a + 3}, {"indices": np.flip}, {"starts": np.flip}):
        with pytest.raises(pcmm.FormatError, match=f"'{next(iter(change))}'"):
            load_changed(tmp_path, WEIGHTS.to_sparse(), **change)


def test_a_program_of_another_version_is_compiled_again(tmp_path):
    fields = {"program_version": "999", "method": "unheard-of"}
    plan = load_changed(tmp_path, WEIGHTS, fields, words=np.invert)
    assert KEY.decrypt(plan @ encrypt([1, 0, 0])).tolist() == [3, 0, 5, 1]


def test_the_prime_test_agrees_with_trial_division_and_sees_through_pseudoprimes():
    for odd in range(39, 2000, 2):
        assert _is_prime(odd) == all(odd % divisor for divisor in range(3, odd))
    assert _is_prime(2**61 - 1)
    assert not _is_prime(149491 * 747451 * 34233211)  # passes every base up to 31
