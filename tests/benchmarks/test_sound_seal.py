"""The sound SEAL baseline is exact, and takes each step that keeps the weights out of a reply."""

import numpy as np
import pytest

from pcmm_torch.cli.bench.workloads import inputs, signed_weights

pytest.importorskip("tenseal")
pytest.importorskip("zstandard")

from tenseal import sealapi as seal

from benchmarks.peers import sound_seal
from benchmarks.peers.sound_seal import DEGREE, SoundSeal


@pytest.fixture
def prepare(monkeypatch):
    def prepare(weights, columns, block):
        monkeypatch.setattr(sound_seal, "fastest_block", lambda *_: block)
        return SoundSeal(weights, columns)

    return prepare


def round_trip(scheme, values):
    return scheme.decrypt(scheme.multiply(scheme.receive(scheme.encrypt(values))))


def centred(residues, modulus):
    return (residues + modulus // 2) % modulus - modulus // 2


def lifted(bfv, cipher):
    """Both polynomials as Python's integers, by the Chinese remainder theorem."""
    (p, q), words = bfv.primes, bfv.words(cipher).astype(object)
    return centred(words[:, 0] * q * pow(q, -1, p) + words[:, 1] * p * pow(p, -1, q), p * q)


def noise_of(bfv, cipher):
    """What a key holder can find in each coefficient, with no help from SEAL's decryption."""
    modulus = bfv.primes[0] * bfv.primes[1]
    probe = np.zeros((2, 2, DEGREE), "<i8")
    probe[1, :, 0] = [modulus // bfv._modulus % prime for prime in bfv.primes]
    plain = seal.Plaintext()
    bfv._decryptor.decrypt(bfv.ciphertext(probe), plain)  # (0, Δ) decrypts to the key
    key = centred(np.array([plain.data(i) for i in range(plain.coeff_count())]), bfv._modulus)
    assert set(key) == {-1, 0, 1}
    c0, c1 = lifted(bfv, cipher)
    phase = c0
    for shift in (0, 46):
        limb = (c1 % modulus >> shift & 2**46 - 1).astype(np.int64)
        product = np.convolve(limb, np.pad(key, (0, DEGREE + 1 - len(key)))).astype(object)
        phase = phase + (product[:DEGREE] - product[DEGREE:] << shift)
    return np.abs(centred(phase * bfv._modulus, modulus) // bfv._modulus)


@pytest.mark.parametrize("block", [(1, 1, 1), (2, 3, 2), (5, 7, 3), (8, 64, 8), (1, 4096, 1)])
def test_blocks_need_not_divide_the_matrices(prepare, block):
    weights, values = signed_weights(5, 7), inputs(7, 3)
    assert np.array_equal(round_trip(prepare(weights, 3, block), values), weights @ values)


@pytest.mark.parametrize("inner", [784, 2080])
def test_the_largest_results_do_not_wrap(inner):
    weights, values = np.full((2, inner), 127) * [[1], [-1]], np.full((inner, 1), 127)
    assert np.array_equal(round_trip(SoundSeal(weights, 1), values), weights @ values)


@pytest.mark.parametrize("weights", [np.ones((1, 2081), int), np.full((1, 1), 128)])
def test_a_product_that_the_flood_does_not_suit_is_refused(prepare, weights):
    with pytest.raises(ValueError, match="flood"):
        prepare(weights, 1, (1, 1, 1))


def test_the_flood_is_2_to_the_40_times_the_noise_that_the_weights_leave(prepare):
    weights = np.random.default_rng(0).choice([-127, 127], (128, 784))
    scheme = prepare(weights, 1, (128, 32, 1))
    bfv, outputs = scheme.bfv, scheme.outputs
    (ciphers,) = scheme.receive(scheme.encrypt(inputs(784, 1)))
    bare = bfv.dot(ciphers, scheme._factors[0])
    bfv._evaluator.transform_from_ntt_inplace(bare)
    bound = sound_seal.noise_bound(128, 784)
    assert bound / 8 < noise_of(bfv, bare)[outputs].max() < bound
    flooded = noise_of(bfv, bfv.conceal(bfv.dot(ciphers, scheme._factors[0]), outputs))[outputs]
    assert np.median(flooded) > 2**40 * bound
    assert len(set(flooded % 2**16)) > 120  # its low bits are random too


def test_a_fresh_encryption_of_zero_hides_c1(prepare, monkeypatch):
    scheme = prepare(signed_weights(4, 8), 1, (4, 8, 1))
    bfv, (ciphers,) = scheme.bfv, scheme.receive(scheme.encrypt(inputs(8, 1)))

    def c1():
        return lifted(bfv, bfv.conceal(bfv.dot(ciphers, scheme._factors[0]), scheme.outputs))[1]

    assert np.median(np.abs(c1() - c1())) > 2**88  # as far apart as uniform values
    # With the same u, the small noise is left. Without that, one division would find u.
    random = sound_seal._random
    monkeypatch.setattr(
        sound_seal, "_random", lambda n, kind: np.arange(n) if kind == "u4" else random(n, kind)
    )
    assert np.std((c1() - c1()).astype(float)) == pytest.approx(21**0.5, rel=0.1)


def test_a_reply_has_one_prime_and_of_c0_only_the_outputs(prepare):
    weights, values = signed_weights(4, 8), inputs(8, 2)
    scheme = prepare(weights, 2, (4, 8, 2))
    (reply,) = scheme.multiply(scheme.receive(scheme.encrypt(values)))
    assert len(reply) * 8 == (4096 + 4 * 2) * scheme.bfv.primes[0].bit_length()
    assert np.array_equal(scheme.decrypt([reply]), weights @ values)
