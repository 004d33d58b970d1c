"""The native package itself, and its agreement with the plain-digit model."""

import pytest

from pcmm_torch.tfhe import _circuit
from tests.tfhe import model

SIGNUM = [0, *[1] * 15, 0, *[-1] * 15]
NOT_NEGATIVE = [1] * 16 + [0] * 16


@pytest.fixture
def parts(real_keys):
    key, ev = real_keys
    return key._secret, ev._bootstrapper


def test_the_noise_limit_is_the_parameter_sets(native):
    assert (
        native.MAX_QUADRATIC_WEIGHT == _circuit.MAX_QUADRATIC_WEIGHT == model.MAX_QUADRATIC_WEIGHT
    )


@pytest.mark.parametrize("table", [[*range(-8, 8), *range(8, -8, -1)], NOT_NEGATIVE])
def test_a_bootstrap_applies_its_table_to_all_32_messages(native, parts, table):
    secret, bootstrapper = parts
    ciphertexts = native.expand(native.encrypt(secret, range(-16, 16)))
    results = bootstrapper.run([([(c, 1)], 0, table) for c in ciphertexts], 2)
    expected = [table[message] for message in range(-16, 16)]
    assert native.decrypt(secret, results) == pytest.approx(expected, abs=0.01)


def test_sums_at_the_noise_limit_are_right_and_threads_change_nothing(native, parts):
    secret, bootstrapper = parts
    fresh = native.expand(native.encrypt(secret, [1, -1]))
    one, minus_one = bootstrapper.run([([(c, 1)], 0, SIGNUM) for c in fresh], 1)
    jobs = [([(one, 15)], constant, SIGNUM) for constant in (-16, -15, -14)]
    jobs += [([(one, 12), (minus_one, 9)], constant, SIGNUM) for constant in (-4, -3, -2)]
    results = bootstrapper.run(jobs, 1)
    assert native.decrypt(secret, results) == pytest.approx([-1, 0, 1] * 2, abs=0.01)
    assert bootstrapper.run(jobs, 3) == results


def test_bad_arguments_are_value_errors(native, parts):
    secret, bootstrapper = parts
    [ciphertext] = native.expand(native.encrypt(secret, [1]))
    for message, call in [
        ("secret key has 3 bytes", lambda: native.encrypt(b"abc", [1])),
        ("not 0 or 1", lambda: native.encrypt(b"\2" * len(secret), [1])),
        ("evaluation key has 3 bytes", lambda: native.Bootstrapper(b"abc", 1)),
        ("whole words", lambda: native.expand(bytes(17))),
        ("ciphertext has 3 bytes", lambda: native.decrypt(secret, [b"abc"])),
        ("ciphertext has 3 bytes", lambda: bootstrapper.run([([(b"abc", 1)], 0, SIGNUM)], 1)),
        ("not negacyclic", lambda: bootstrapper.run([([(ciphertext, 1)], 0, range(32))], 1)),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
