"""Dense products on real ciphertexts."""

import numpy as np
import pytest
import torch

import pcmm_torch as pcmm
from pcmm_torch import packed
from pcmm_torch.packed._matrix import LARGEST_RESULT
from tests.packed.parties import assert_right, exchange, integers, key_for, sent

both_schemes = pytest.mark.parametrize("scheme", ["bfv", "ckks"])
BYTES = (127, 127)


@both_schemes
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((1, 1, 1), {}),
        ((8, 8, 8), {}),
        ((20, 4, 30), {"method": "bmm1"}),
        ((15, 16, 17), {"method": "bmm2"}),
        ((14, 17, 15), {"method": "bmm2"}),
        ((1500, 3, 4), {"method": "bmm3"}),
        ((2, 5, 4100), {"method": "seglks"}),
        ((9, 3, 2), {"method": "seglks"}),
        ((7, 5, 6), {"method": "block-bmm1", "block": (4, 3, 5)}),
        ((7, 5, 6), {"method": "block-bmm2", "block": (4, 3, 5)}),
        ((6, 4, 6), {"method": "strassen-bmm1", "block": (3, 2, 5)}),
        ((12, 8, 18), {"method": "strassen-bmm2", "block": (3, 2, 5)}),
        ((9, 4, 5), {"method": "bmm1", "tiled": False}),
        ((4, 3, 5), {"method": "bmm2", "tiled": False, "block": (4, 3, 5)}),
        ((7, 3, 5), {"method": "bmm3", "tiled": False}),
    ],
    ids=str,
)
def test_every_method_gives_the_product(sizes, options, scheme):
    a, b = integers(*sizes[:2]), integers(*sizes[1:])
    c = exchange(packed.Matmul(*sizes, max_abs=BYTES, **options), a, b, scheme)
    assert c.dtype == (torch.int64 if scheme == "bfv" else torch.float64)
    assert_right(c, a @ b, scheme)


@pytest.mark.slow
@both_schemes
@pytest.mark.parametrize(
    ("sizes", "method"),
    [((128, 131, 129), "bmm3"), ((1, 4200, 3), "seglks"), ((2, 2001, 1), "bmm1")],
)
def test_the_longest_sums_and_rotation_chains_stay_right(sizes, method, scheme):
    a, b = integers(*sizes[:2]), integers(*sizes[1:])
    job = packed.Matmul(*sizes, max_abs=BYTES, method=method)
    assert_right(exchange(job, a, b, scheme), a @ b, scheme)


@both_schemes
@pytest.mark.parametrize("method", ["strassen-bmm2", "seglks"])
def test_all_zero_operands_give_zero(method, scheme):
    job = packed.Matmul(2, 2, 2, max_abs=(0, 127), method=method)
    zeros = np.zeros((2, 2), np.int8)
    assert_right(exchange(job, zeros, zeros, scheme), zeros, scheme)


@pytest.mark.parametrize("size", [1e-30, 1.0, 1e12])
def test_ckks_is_accurate_at_any_magnitude(size):
    a, b = torch.rand(4, 6, dtype=torch.float64) * size, torch.rand(6, 5, requires_grad=True)
    c = exchange(packed.Matmul(4, 6, 5, max_abs=(size, 1)), a, b, "ckks")
    torch.testing.assert_close(c, a @ b.detach().double(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("method", ["bmm1", "seglks"])
def test_ckks_bears_a_loose_max_abs(method):
    a, b = torch.randn(3, 8), torch.randn(8, 5)
    c = exchange(packed.Matmul(3, 8, 5, max_abs=(1000, 1000), method=method), a, b, "ckks")
    assert_right(c, a @ b, "ckks")


def test_bfv_multiplies_reals_exactly_once_rounded_to_fixed_point():
    a, b = torch.randn(4, 6).clamp(-3, 3), torch.full((6, 5), 0.1)
    job = packed.Matmul(4, 6, 5, max_abs=(3.0, 0.1))
    assert job.fraction_bits == (12, 16)  # 6 * (3 << 12) * 6554 is just under 2**29
    c = exchange(job, a, b)
    assert c.dtype == torch.float32
    rounded = (a.double() * 2**12).round() @ (b.double() * 2**16).round() / 2**28
    assert torch.equal(c, rounded.float())


def test_bfv_is_exact_up_to_half_its_modulus_and_refuses_one_more():
    top = LARGEST_RESULT // 2
    job = packed.Matmul(2, 2, 1, max_abs=(top, 1))
    c = exchange(job, [[top, top], [-top, -top]], [[1], [1]])
    assert c.tolist() == [[LARGEST_RESULT], [-LARGEST_RESULT]]
    ones = np.ones((1, 2), int)
    for max_abs in [(top + 1, 1), (1e6, 1e6)]:
        with pytest.raises(pcmm.RangeError, match="BFV holds at most 536846336"):
            exchange(packed.Matmul(1, 2, 1, max_abs=max_abs), ones, ones.T)


def test_integers_that_meet_fixed_point_cannot_wrap():
    job = packed.Matmul(1, 1, 1, max_abs=(1e6, 1.0))
    million = np.array([[10**6]])
    assert exchange(job, million, np.array([[1]])).item() == 10**6
    with pytest.raises(pcmm.RangeError, match="could reach"):
        exchange(job, million, [[1.0]])


@both_schemes
@pytest.mark.parametrize(("limit", "other"), [(9.0, [[0.4]]), (9, [[2.0]])])
def test_a_lists_values_decide_nothing_that_is_public(scheme, limit, other):
    job, key = packed.Matmul(1, 1, 1, max_abs=(limit, 9)), key_for(scheme).public_key
    first, second = (job.encrypt_left(a, key)._store()[0] for a in ([[0]], other))
    assert first == second


def test_ckks_drowns_a_results_own_error_in_noise_that_no_repeat_averages_out():
    key, job = key_for("ckks"), packed.Matmul(15, 16, 17, max_abs=BYTES, method="bmm1")
    a, b = integers(15, 16), integers(16, 17)
    left, right = job.encrypt_left(a, key.public_key), job.encrypt_right(b, key.public_key)
    product = job.multiply(left, right, key.evaluation_key(job))
    shown = job.decrypt(product, key)
    (part,), (index,) = product._parts, job._layout("product")
    bare = key._scheme.decrypt(key._decryptor, part)[0, : len(index)].real * product._scale
    own_error = bare - (a @ b).numpy().ravel()[index]
    assert (shown - a @ b).std() > 8 * own_error.std()
    assert torch.equal(job.decrypt(sent(product), sent(key)), shown)


def test_a_bfv_product_holds_no_partial_sums():
    key, job = key_for("bfv"), packed.Matmul(3, 4, 5, max_abs=(1, 1), method="bmm2")
    left = job.encrypt_left(np.ones((3, 4)), key.public_key)
    right = job.encrypt_right(np.ones((4, 5)), key.public_key)
    (part,) = job.multiply(left, right, key.evaluation_key(job))._parts
    slots = key._scheme.decrypt(key._decryptor, part)[0]
    assert (slots[:15] == 4).all()
    assert np.median(np.abs(slots[15:60])) > 10**7


def test_progress_counts_every_multiplication():
    key, job, calls = key_for("ckks"), packed.Matmul(2, 3, 1, max_abs=BYTES, method="bmm1"), []
    left = job.encrypt_left(integers(2, 3), key.public_key)
    right = job.encrypt_right(integers(3, 1), key.public_key)
    job.multiply(left, right, key.evaluation_key(job), progress=lambda *call: calls.append(call))
    assert calls == [(1, 3), (2, 3), (3, 3)]


@both_schemes
def test_one_encrypted_matrix_serves_transposed_in_another_job(scheme):
    key, w, x, g = key_for(scheme), integers(4, 5), integers(3, 4), integers(3, 5)
    forward = packed.Matmul(3, 4, 5, max_abs=BYTES, tiled=False, block=(3, 4, 5))
    backward = packed.Matmul(3, 5, 4, max_abs=BYTES, tiled=False, block=(3, 5, 4))
    evaluation_key = key.evaluation_key(forward, backward)
    weights = forward.encrypt_right(w, key.public_key)
    assert weights.T._parts is weights._parts
    y = forward.multiply(forward.encrypt_left(x, key.public_key), weights, evaluation_key)
    back = backward.multiply(
        backward.encrypt_left(g, key.public_key), sent(weights.T), evaluation_key
    )
    assert_right(forward.decrypt(y.T, key), (x @ w).T, scheme)
    assert_right(backward.decrypt(back, key), g @ w.T, scheme)


@both_schemes
def test_row_encoding_switches_in_and_out(scheme):
    key, a, b = key_for(scheme), integers(4, 6), integers(6, 2)
    job = packed.Matmul(4, 6, 2, max_abs=BYTES, tiled=False)
    evaluation_key = key.evaluation_key(job)
    left, right = (
        sent(sent(encrypt(x, key.public_key, encoding="rows")).to_bicyclic(evaluation_key))
        for encrypt, x in ((job.encrypt_left, a), (job.encrypt_right, b))
    )
    product = sent(job.multiply(left, right, evaluation_key))
    assert_right(job.decrypt(product, key), a @ b, scheme)
    assert_right(job.decrypt(sent(left.T.to_rows(evaluation_key)), key), a.T, scheme)
    with pytest.raises(pcmm.RangeError, match="no modulus left"):
        product.to_rows(evaluation_key)

    left, right = job.encrypt_left(a, key.public_key), job.encrypt_right(b, key.public_key)
    rows = sent(job.multiply(left, right, evaluation_key).to_rows(evaluation_key))
    slots = key._scheme.decrypt(key._decryptor, rows._parts[0])[0] * rows._scale
    assert_right(torch.tensor(slots[:9]), [*(a @ b).flatten(), 0], scheme)


def test_untiled_operands_are_checked_by_encoding_shape_padding_and_depth():
    key = key_for("bfv")
    job = packed.Matmul(2, 2, 2, max_abs=BYTES, tiled=False, block=(3, 2, 5))
    evaluation_key, x = key.evaluation_key(job), integers(2, 2)
    left, right = job.encrypt_left(x, key.public_key), job.encrypt_right(x, key.public_key)
    rows = left.to_rows(evaluation_key)
    wide = packed.Matmul(2, 3, 1, max_abs=BYTES, tiled=False)
    for operand, error, words in [
        (rows, ValueError, "to_bicyclic"),
        (wide.encrypt_left(integers(2, 3), key.public_key), ValueError, r"shape \(2, 3\)"),
        (left.T, pcmm.KeyMismatchError, "padded it to"),
        (rows.to_bicyclic(evaluation_key), pcmm.RangeError, "no modulus left"),
    ]:
        with pytest.raises(error, match=words):
            job.multiply(operand, right, evaluation_key)
    with pytest.raises(pcmm.UnsupportedError, match="to_bicyclic"):
        _ = rows.T


class TestMixUps:
    job = packed.Matmul(2, 2, 2, max_abs=BYTES)

    @pytest.fixture
    def operands(self):
        public_key, x = key_for("bfv").public_key, integers(2, 2)
        return self.job.encrypt_left(x, public_key), self.job.encrypt_right(x, public_key)

    @pytest.fixture
    def evaluation_key(self):
        return key_for("bfv").evaluation_key(self.job)

    @both_schemes
    def test_a_wrong_key_is_refused_at_every_step(self, operands, evaluation_key, scheme):
        other = key_for(scheme, owner=1)
        stray = self.job.encrypt_right(integers(2, 2), other.public_key)
        with pytest.raises(pcmm.KeyMismatchError, match="right operand is encrypted for key"):
            self.job.multiply(operands[0], stray, evaluation_key)
        with pytest.raises(pcmm.KeyMismatchError, match="left operand is encrypted for key"):
            self.job.multiply(*operands, other.evaluation_key(self.job))
        with pytest.raises(pcmm.KeyMismatchError, match="the secret key is"):
            self.job.decrypt(self.job.multiply(*operands, evaluation_key), other)

    def test_nothing_from_another_job_is_taken(self, operands, evaluation_key):
        key, other = key_for("bfv"), packed.Matmul(2, 2, 2, max_abs=(127, 126))
        with pytest.raises(pcmm.KeyMismatchError, match="belongs to another job"):
            other.multiply(*operands, key.evaluation_key(other))
        with pytest.raises(pcmm.KeyMismatchError, match="evaluation key was made for another job"):
            self.job.multiply(*operands, key.evaluation_key(other))
        with pytest.raises(pcmm.KeyMismatchError, match="belongs to another job"):
            other.decrypt(self.job.multiply(*operands, evaluation_key), key)

    def test_arguments_in_the_wrong_place_are_named(self, operands, evaluation_key):
        key, (left, right) = key_for("bfv"), operands
        with pytest.raises(ValueError, match="pass the result of encrypt_left"):
            self.job.multiply(right, left, evaluation_key)
        with pytest.raises(ValueError, match="pass the result of multiply"):
            self.job.decrypt(left, key)
        with pytest.raises(TypeError, match=r"encrypt it with job\.encrypt_right"):
            self.job.multiply(left, integers(2, 2), evaluation_key)
        with pytest.raises(TypeError, match=r"pass key\.public_key"):
            self.job.encrypt_left(integers(2, 2), key)
        with pytest.raises(TypeError, match="only the secret key"):
            self.job.decrypt(left, key.public_key)
        with pytest.raises(pcmm.UnsupportedError, match="tiled=False"):
            _ = left.T

    @pytest.mark.parametrize(
        ("values", "error", "words"),
        [
            (np.zeros((2, 3)), ValueError, r"shape \(2, 3\).*needs \(2, 2\)"),
            (np.full((2, 2), -128, np.int8), pcmm.RangeError, r"\[0, 0\] that is over its max_abs"),
            (np.full((2, 2), -(2**63)), pcmm.RangeError, "over its max_abs"),
            (np.full((2, 2), 2**64 - 1, np.uint64), pcmm.RangeError, "past int64"),
            (np.full((2, 2), np.nan), pcmm.RangeError, "NaN"),
            (np.full((2, 2), 0.5), ValueError, "Give 127.0 for fixed point"),
            (np.zeros((2, 2), complex), TypeError, "real numbers"),
        ],
    )
    def test_values_that_do_not_fit_are_refused(self, values, error, words):
        with pytest.raises(error, match=words):
            self.job.encrypt_left(values, key_for("bfv").public_key)


def test_fixed_point_of_a_few_levels_is_refused():
    job = packed.Matmul(1, 1, 1, max_abs=(1.0, 10**8))
    with pytest.raises(pcmm.RangeError, match=r"multiples of 0\.25"):
        job.encrypt_left([[0.3]], key_for("bfv").public_key)


@pytest.mark.parametrize(
    ("sizes", "options", "error", "words"),
    [
        ((0, 2, 2), {}, ValueError, "from 1 to"),
        ((2.5, 2, 2), {}, TypeError, "three integers"),
        ((2, 2, 2), {"max_abs": 127}, TypeError, "two numbers"),
        ((2, 2, 2), {"max_abs": (-1, 1)}, ValueError, "each max_abs"),
        ((2, 2, 2), {"max_abs": (float("nan"), 1)}, ValueError, "each max_abs"),
        ((2, 2, 2), {"method": "fast"}, ValueError, "one of bmm1"),
        ((64, 64, 64), {"method": "bmm1"}, ValueError, "has 4096; use method='auto'"),
        ((2, 2, 2), {"block": (2, 3, 4)}, ValueError, "coprime"),
        ((9, 9, 9), {"method": "bmm1", "block": (2, 3, 5)}, ValueError, "leave block out"),
        ((2, 2, 2), {"method": "seglks", "tiled": False}, ValueError, "works with bmm1"),
    ],
)
def test_a_job_that_cannot_be_made_says_why(sizes, options, error, words):
    with pytest.raises(error, match=words):
        packed.Matmul(*sizes, **{"max_abs": BYTES, **options})
