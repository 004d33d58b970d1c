import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import pcmm_torch as pcmm
from pcmm_torch import tfhe
from pcmm_torch._io.container import peek

METHODS = ["auto", "bitplane", "cussen", "schoolbook"]
X, Y = torch.tensor([-15, 6, 0]), torch.tensor([-13, -15, 9])
CASES = {
    "add": (lambda ev, x, y: ev.add(x, y), X + Y),
    "sub": (lambda ev, x, y: ev.sub(x, y), X - Y),
    "scale": (lambda ev, x, y: ev.scale(x, [805, -7, 4096]), X * torch.tensor([805, -7, 4096])),
    "mul": (lambda ev, x, y: ev.mul(x[:2], y[:2]), (X * Y)[:2]),
    "square": (lambda ev, x, y: ev.square(x[:2]), X[:2] ** 2),
    "sign": (lambda ev, x, y: ev.sign(ev.add(x, x[[1, 1, 2]])), torch.tensor([-1, 1, 0])),
    "maximum": (lambda ev, x, y: ev.maximum(x, y), torch.maximum(X, Y)),
    "relu": (lambda ev, x, y: ev.relu(x), X.relu()),
    "round": (lambda ev, x, y: ev.round(x, 2), torch.tensor([-16, 8, 0])),
    "plain operand": (lambda ev, x, y: ev.maximum(-3, ev.sub(5, x)), (5 - X).clamp(min=-3)),
}


@pytest.mark.parametrize("name", CASES)
def test_each_operation_decrypts_to_the_plain_result(keys, name):
    key, ev = keys
    operation, expected = CASES[name]
    result = key.decrypt(operation(ev, key.encrypt(X, bits=4), key.encrypt(Y, bits=4)))
    assert result.dtype == torch.int64
    assert torch.equal(result, expected)


def test_karatsuba_is_exact_on_a_full_product(keys):
    key, ev = keys
    x, y = key.encrypt([65535, -54321])
    assert key.decrypt(ev.mul(x, y)).item() == 65535 * -54321


def test_a_layer_and_its_relu_are_exact(keys):
    key, ev = keys
    w, x = torch.tensor([[3, -2, 1], [-3, 2, 2], [0, 0, 0]]), torch.tensor([7, -5, 3])
    result = ev.relu(ev.matmul(pcmm.Plan.compile(w), key.encrypt(x, bits=3)))
    assert torch.equal(key.decrypt(result), (w @ x).relu())


@pytest.mark.parametrize("method", METHODS)
@given(st.integers(1, 6), st.integers(1, 6), st.integers(1, 7), st.integers(0, 2**32))
def test_matmul_equals_the_integer_product(model_keys, method, m, n, weight_bits, seed):
    key, ev = model_keys
    rng = np.random.default_rng(seed)
    w = rng.integers(-(2**weight_bits) + 1, 2**weight_bits, (m, n))
    # The second column takes the first row to its bound.
    x = np.stack([rng.integers(-7, 8, n), 7 * np.sign(w[0])], axis=1)
    result = ev.matmul(pcmm.Plan.compile(w, method=method), key.encrypt(x, bits=3))
    assert key.decrypt(result).tolist() == (w @ x).tolist()


@pytest.mark.parametrize("shape", [(3,), (3, 1), (2, 3, 4), (2, 1, 3, 2), (3, 0), (0, 3, 2)])
def test_matmul_takes_the_shapes_of_torch_matmul(model_keys, shape):
    key, ev = model_keys
    w, x = torch.randint(-3, 4, (2, 3)), torch.randint(-3, 4, shape)
    assert torch.equal(key.decrypt(ev.matmul(pcmm.Plan.compile(w), key.encrypt(x, bits=2))), w @ x)


def bootstraps_of_matmul(key, w, method):
    ev = key.evaluation_key()
    ev.matmul(pcmm.Plan.compile(w, method=method), key.encrypt([0] * w.shape[1], bits=4))
    return ev.bootstraps


def test_a_plans_savings_are_saved_bootstraps(model_keys):
    key, _ = model_keys
    w = torch.randint(-7, 8, (16, 16))
    assert bootstraps_of_matmul(key, w, "auto") < bootstraps_of_matmul(key, w, "schoolbook")


@pytest.mark.parametrize("method", ["auto", "schoolbook"])
def test_a_plans_doublings_are_free(model_keys, method):
    w = torch.tensor([[64, 0], [0, -8], [0, 0]])
    assert bootstraps_of_matmul(model_keys[0], w, method) == 0


def test_all_digits_of_all_elements_share_a_batch(model_keys):
    key, ev = model_keys
    ev.add(key.encrypt(torch.arange(10), bits=8), key.encrypt(torch.arange(10), bits=8))
    assert ev._bootstrapper.batches == [80, 80]
    assert ev.bootstraps == 160
    assert key.evaluation_key().bootstraps == 0


def test_operands_broadcast_and_may_be_plain(model_keys):
    key, ev = model_keys
    x, y = torch.tensor([[5], [-9]]), torch.tensor([3, -4, 0])
    operations = {ev.add: torch.add, ev.sub: torch.sub, ev.mul: torch.mul, ev.maximum: torch.max}
    for operation, expected in operations.items():
        for left, right in [(key.encrypt(x), y), (x.numpy(), key.encrypt(y, bits=3))]:
            assert torch.equal(key.decrypt(operation(left, right)), expected(x, y))
    assert key.decrypt(ev.add(key.encrypt(4), -9)).tolist() == -5
    assert key.decrypt(ev.relu(key.encrypt(torch.zeros(0, 2, dtype=torch.int8)))).shape == (0, 2)


def test_two_copies_of_a_ciphertext_are_known_to_be_one(keys):
    key, ev = keys
    x = key.encrypt([9, -4], bits=4)
    before = ev.bootstraps
    difference = ev.sub(x, tfhe.EncryptedIntegers.from_bytes(x.to_bytes()))
    assert key.decrypt(difference).tolist() == [0, 0]
    assert ev.bootstraps == before


def test_results_grow_past_int64_and_never_wrap(model_keys):
    key, ev = model_keys
    result = ev.square(key.encrypt([-(2**32) + 1], bits=32))
    assert key.decrypt_to_list(result) == [(2**32 - 1) ** 2]
    with pytest.raises(pcmm.RangeError, match="decrypt_to_list"):
        key.decrypt(result)


def test_bad_arguments_are_refused_before_any_bootstrap(model_keys):
    key, ev = model_keys
    x, plan = key.encrypt([1, 2, 3]), pcmm.Plan.compile(torch.ones(2, 2, dtype=torch.int8))
    stranger = tfhe.SecretKey.generate().encrypt([1, 2, 3])
    for error, message, call in [
        (ValueError, r"\(3,\) and \(2,\)", lambda: ev.add(x, x[:2])),
        (ValueError, r"\(3,\) and \(2,\)", lambda: ev.scale(x, [1, 2])),
        (ValueError, r"needs x of shape \(2,\)", lambda: ev.matmul(plan, x)),
        (ValueError, r"not \(\)", lambda: ev.matmul(plan, x[0])),
        (ValueError, "from 0 to .*, not -1", lambda: ev.round(x, -1)),
        (pcmm.KeyMismatchError, "encrypted under key", lambda: ev.maximum(x, stranger)),
        (pcmm.KeyMismatchError, "encrypted under key", lambda: ev.matmul(plan, stranger[:2])),
        (pcmm.RangeError, "over 64 bits", lambda: ev.scale(x, 2**64)),
        (pcmm.RangeError, "max_elements", lambda: ev.add(x[None, [0] * 2**14].T, [0] * 2**14)),
        (TypeError, "Plan.compile", lambda: ev.matmul(torch.ones(2, 3), x)),
        (TypeError, "not Tensor", lambda: ev.relu(torch.tensor([1]))),
        (TypeError, "at least one operand", lambda: ev.mul(1, 2)),
        (TypeError, "not float", lambda: ev.scale(x, 0.5)),
        (TypeError, "`mul` takes", lambda: ev.scale(x, x)),
        (TypeError, "digits must be an integer", lambda: ev.round(x, 1.0)),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert ev.bootstraps == 0


WITH_PLAIN = {
    "scale": (lambda ev, x, k, **bits: ev.scale(x, k, **bits), lambda k: X * k),
    "mul": (lambda ev, x, k, **bits: ev.mul(k, x, **bits), lambda k: X * k),
    "sub": (lambda ev, x, k, **bits: ev.sub(k, x, **bits), lambda k: k - X),
    "maximum": (lambda ev, x, k, **bits: ev.maximum(x, k, **bits), lambda k: X.clamp(min=k)),
    "matmul": (
        lambda ev, x, k, **bits: ev.matmul(pcmm.Plan.compile([[k, 0, k], [0, -k, 0]]), x, **bits),
        lambda k: torch.tensor([[k, 0, k], [0, -k, 0]]) @ X,
    ),
    "later steps": (
        lambda ev, x, k, **bits: ev.square(ev.round(ev.relu(ev.scale(x, k, **bits)[:2]), 2)),
        lambda k: (((X[:2] * k).relu() + 2) // 4 * 4) ** 2,
    ),
    "sign": (lambda ev, x, k, **bits: ev.sign(ev.scale(x, k, **bits)), lambda k: (X * k).sign()),
}


@pytest.mark.parametrize("name", WITH_PLAIN)
@pytest.mark.parametrize("bits", [{}, {"bits": 10}], ids=["default", "stated"])
def test_a_reply_shows_nothing_of_a_plain_operand(model_keys, name, bits):
    (key, ev), (operation, expected) = model_keys, WITH_PLAIN[name]
    x, outlines = key.encrypt(X, bits=4), set()
    for k in (0, 1, -4, 3, 805, -1023):
        result = operation(ev, x, k, **bits)
        reply = result.to_bytes()
        assert torch.equal(key.decrypt(tfhe.EncryptedIntegers.from_bytes(reply)), expected(k))
        outlines.add((result.bits, len(reply), peek(reply).array("digits").tobytes()))
    assert len(outlines) == 1


def test_a_guess_at_a_plain_factor_does_not_give_the_same_reply(keys):
    key, ev = keys
    x = key.encrypt([-3], bits=2)
    replies = [ev.scale(x, -2, bits=2).to_bytes() for _ in range(2)]
    ciphertexts = [peek(data).array("ciphertexts") for data in (*replies, x[:].to_bytes())]
    assert len(np.unique(np.concatenate(ciphertexts), axis=0)) == 5 + 5 + 2
    assert key.decrypt(tfhe.EncryptedIntegers.from_bytes(replies[0])).tolist() == [6]


@given(x=st.integers(-(2**17) + 1, 2**17 - 1), y=st.integers(-(2**17) + 1, 2**17 - 1))
@settings(max_examples=3)
def test_a_product_with_more_digits_than_its_bound_needs_is_sent_whole(model_keys, x, y):
    key, ev = model_keys
    a, b = ev.add(key.encrypt(x, bits=17), 1, bits=1), key.encrypt(y, bits=17)
    reply = tfhe.EncryptedIntegers.from_bytes((product := ev.mul(a, b)).to_bytes())
    assert product._numbers.item().width > reply.bits
    assert key.decrypt(reply).item() == (x + 1) * y


def test_a_plain_operand_past_its_stated_bits_is_refused(model_keys):
    key, ev = model_keys
    for operation, _ in WITH_PLAIN.values():
        with pytest.raises(pcmm.RangeError, match="needs over 3 bits"):
            operation(ev, key.encrypt(X, bits=4), -8, bits=3)
    assert ev.bootstraps == 0
