"""The sound SEAL baseline is exact, and takes each step that keeps the weights out of a reply.

The oracles are Python's integers, and SEAL's own decryption.
"""

import math
import struct

import numpy as np
import pytest

from pcmm_torch.cli.bench.workloads import inputs, signed_weights

pytest.importorskip("tenseal")

from tenseal import sealapi as seal
from tenseal.sealapi import util

from benchmarks.peers import sound_seal
from benchmarks.peers.bfv import Stream
from benchmarks.peers.sound_seal import DEGREE, SoundSeal


def round_trip(scheme, values):
    return scheme.decrypt(scheme.multiply(scheme.receive(scheme.encrypt(values))))


def centred(residues, modulus):
    return (residues + modulus // 2) % modulus - modulus // 2


def coefficients(residues, prime):
    """Out of NTT form."""
    tables = util.NTTTables(12, seal.Modulus(prime))
    return np.array(util.inverse_ntt_negacyclic_harvey(list(residues), tables), object) % prime


def lifted(bfv, cipher):
    """Both polynomials as Python's integers, by the Chinese remainder theorem."""
    p, q = bfv.primes
    return [
        coefficients(by_p, p) * q * pow(q, -1, p) + coefficients(by_q, q) * p * pow(p, -1, q)
        for by_p, by_q in cipher.tolist()
    ]


def times_small(polynomial, small):
    """The product modulo x**DEGREE + 1, for coefficients below 2**92 and a ternary factor."""
    total = 0
    for shift in (0, 46):
        limb = (polynomial >> shift & 2**46 - 1).astype(np.int64)
        product = np.append(np.convolve(limb, small.astype(np.int64)), 0).astype(object)
        total = total + (product[:DEGREE] - product[DEGREE:] << shift)
    return total


def noise_of(bfv, c0, c1, modulus):
    """What a key holder can find in each coefficient."""
    residues = [bfv.secret_key.data().data(i) for i in range(DEGREE)]
    key = centred(coefficients(residues, bfv.primes[0]), bfv.primes[0])
    assert set(key) == {-1, 0, 1}
    phase = c0 + times_small(c1 % modulus, key)
    return (centred(phase * bfv.plain_modulus, modulus) / bfv.plain_modulus).astype(float)


def outputs_of(bfv):
    r, k, c = bfv.block
    return slice(k - 1, r * k * c, k)


def read(bfv, reply):
    """A reply's two polynomials, with zeros for the coefficients that were dropped."""
    words = [int.from_bytes(reply[at : at + 5], "little") for at in range(0, len(reply), 5)]
    c0 = np.zeros(DEGREE, object)
    c0[outputs_of(bfv)] = words[DEGREE:]
    return c0, coefficients(words[:DEGREE], bfv.primes[0])


@pytest.mark.parametrize("block", [(1, 1, 1), (2, 3, 2), (5, 7, 3), (8, 64, 8), (1, 4096, 1)])
def test_blocks_need_not_divide_the_matrices(block):
    weights, values = signed_weights(5, 7), inputs(7, 3)
    assert np.array_equal(round_trip(SoundSeal(weights, 3, block), values), weights @ values)


@pytest.mark.parametrize("inner", [784, 2080])
def test_the_largest_results_do_not_wrap(inner):
    weights, values = np.full((2, inner), 127) * [[1], [-1]], np.full((inner, 1), 127)
    assert np.array_equal(round_trip(SoundSeal(weights, 1), values), weights @ values)


@pytest.mark.parametrize("weights", [np.ones((1, 2081), int), np.full((1, 1), 128)])
def test_a_product_that_the_flood_does_not_suit_is_refused(weights):
    with pytest.raises(ValueError, match="flood"):
        SoundSeal(weights, 1, (1, 1, 1))


def test_a_request_has_a_fresh_uniform_c1_and_seals_noise():
    scheme = SoundSeal(signed_weights(4, 8), 1, (4, 4, 1))
    bfv, modulus = scheme.bfv, math.prod(scheme.bfv.primes)
    first, second = scheme.receive(scheme.encrypt(inputs(8, 1))).copy()
    again, _ = scheme.receive(scheme.encrypt(inputs(8, 1)))
    assert (first[1] != second[1]).all()
    assert (first[1] != again[1]).all()
    c0, c1 = lifted(bfv, first)
    assert np.mean(c1 % modulus / modulus) == pytest.approx(0.5, abs=0.03)
    assert noise_of(bfv, c0, c1, modulus).std() == pytest.approx(10.5**0.5, rel=0.1)


def test_the_flood_is_2_to_the_40_times_the_noise_that_the_weights_leave():
    weights = np.random.default_rng(0).choice([-127, 127], (256, 784))
    scheme = SoundSeal(weights, 1, (256, 16, 1))
    bfv, outputs, (kept, dropped) = scheme.bfv, outputs_of(scheme.bfv), scheme.bfv.primes
    (product,) = scheme.products(scheme.receive(scheme.encrypt(inputs(784, 1))))
    bound = sound_seal.noise_bound(256, 784)
    bare = noise_of(bfv, *lifted(bfv, product), kept * dropped)[outputs]
    assert bound / 8 < np.abs(bare).max() < bound
    flooded = noise_of(bfv, *read(bfv, scheme.reply(product)), kept)[outputs] * dropped
    assert np.median(np.abs(flooded)) > 2**40 * bound


def test_a_reply_is_the_product_and_a_flooded_encryption_of_zero_switched_to_one_prime():
    scheme = SoundSeal(signed_weights(64, 8), 8, (64, 8, 8))
    bfv, outputs, (kept, dropped) = scheme.bfv, outputs_of(scheme.bfv), scheme.bfv.primes
    (product,) = scheme.products(scheme.receive(scheme.encrypt(inputs(8, 8))))
    public_key = bfv.ciphertexts(1)
    bfv.receive(scheme.public_key, public_key)

    random = np.frombuffer(Stream(bfv.random.seed).words(2 * DEGREE + 512), "<u8")
    bfv.random = Stream(bfv.random.seed)
    u = (random[:DEGREE].astype(object) * 3 >> 64) - 1
    tosses = np.unpackbits(random[DEGREE : 2 * DEGREE].view("u1"), bitorder="little")
    tosses = tosses.reshape(DEGREE, 64).astype(object)
    c0, c1 = (
        bare + times_small(zero % (kept * dropped), u)
        for bare, zero in zip(lifted(bfv, product), lifted(bfv, public_key[0]), strict=True)
    )
    c0[outputs] += random[2 * DEGREE :].view("<i8").astype(object)
    c1 += tosses[:, :21].sum(1) - tosses[:, 21:42].sum(1)

    reply = scheme.reply(product)
    assert len(reply) * 8 == (DEGREE + 64 * 8) * kept.bit_length()
    sent0, sent1 = read(bfv, reply)
    assert np.array_equal(sent0[outputs], (c0[outputs] + dropped // 2) // dropped % kept)
    assert np.array_equal(sent1, (c1 + dropped // 2) // dropped % kept)


def test_seal_itself_decrypts_a_reply(tmp_path):
    weights, values, file = signed_weights(4, 8), inputs(8, 2), tmp_path / "reply"
    scheme = SoundSeal(weights, 2, (4, 8, 2))
    bfv, cipher, plain = scheme.bfv, seal.Ciphertext(), seal.Plaintext()
    (reply,) = scheme.multiply(scheme.receive(scheme.encrypt(values)))

    plain.save(str(file))
    magic = file.read_bytes()[:5]  # with the header's size and SEAL's version

    def framed(body):
        return magic + struct.pack("<3xQ", 16 + len(body)) + body

    members = struct.pack("<4Q?3QdQ", *bfv.context.last_parms_id(), False, 2, DEGREE, 1, 1.0, 1)
    words = np.array([2 * DEGREE, *np.concatenate(read(bfv, reply))], "<u8")
    file.write_bytes(framed(members + framed(words.tobytes())))
    cipher.load(bfv.context, str(file))
    seal.Decryptor(bfv.context, bfv.secret_key).decrypt(cipher, plain)
    found = np.array([plain.data(i) for i in range(DEGREE)[outputs_of(bfv)]])
    assert np.array_equal(centred(found, bfv.plain_modulus), (weights @ values).T.ravel())
