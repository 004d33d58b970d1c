"""Hashing to the curve, against RFC 9380's vectors and its formulas in Python's integers."""

import random

import numpy as np
import pytest

from pcmm_torch import _native
from pcmm_torch._elgamal.compact import hash_to_curve
from tests.elgamal.integers import P, plus, to_pair

B = 0x5AC635D8AA3A93E7B3EBBD55769886BC651D06B0CC53B0F63BCE3C3E27D2604B

# Appendix J.1.1
TAG = b"QUUX-V01-CS02-with-P256_XMD:SHA-256_SSWU_RO_"
VECTORS = {
    b"": (
        0x2C15230B26DBC6FC9A37051158C95B79656E17A1A920B11394CA91C44247D3E4,
        0x8A7A74985CC5C776CDFE4B1F19884970453912E9D31528C060BE9AB5C43E8415,
    ),
    b"abc": (
        0x0BB8B87485551AA43ED54F009230450B492FEAD5F1CC91658775DAC4A3388A0F,
        0x5C41B3D0731A27A7B14BC0BF0CCDED2D8751F83493404C84A88E71FFD424212E,
    ),
    b"abcdef0123456789": (
        0x65038AC8F2B1DEF042A5DF0B33B1F4ECA6BFF7CB0F9C6C1526811864E544ED80,
        0xCAD44D40A656E7AFF4002A8DE287ABC8AE0482B5AE825822BB870D6DF9B56CA3,
    ),
    b"q128_" + b"q" * 128: (
        0x4BE61EE205094282BA8A2042BCB48D88DFBB609301C49AA8B078533DC65A0B5D,
        0x98F8DF449A072C4721D241A3B1236D3CACCBA603F916CA680F4539D2BFB3C29E,
    ),
    b"a512_" + b"a" * 512: (
        0x457AE2981F70CA85D8E24C308B14DB22F3E3862C5EA0F652CA38B5E49CD64BC5,
        0xECB9F0EADC9AEED232DABC53235368C1394C78DE05DD96893EEFA62B0F4757DC,
    ),
}


def root(square):
    candidate = pow(square, (P + 1) // 4, P)
    return candidate if (candidate**2 - square) % P == 0 else None


def image(u):
    """Section 6.6.2."""
    a, z = -3, -10
    denominator = (z**2 * u**4 + z * u**2) % P
    x = -B * pow(a, -1, P) * (1 + pow(denominator, -1, P)) if denominator else B * pow(z * a, -1, P)
    if (y := root(x**3 + a * x + B)) is None:
        x *= z * u**2
        y = root(x**3 + a * x + B)
    return x % P, y if y % 2 == u % 2 else P - y


def mapped(backend, pairs):
    data = b"".join(u.to_bytes(32, "big") for pair in pairs for u in pair)
    elements = np.frombuffer(data, np.uint8).reshape(-1, 2, 32)
    return [to_pair(point) for point in _native.map_to_curve(_native.Job(backend, 2), elements)]


def test_messages_hash_to_the_points_of_the_rfc(backend):
    assert [to_pair(point) for point in hash_to_curve(VECTORS, TAG)] == list(VECTORS.values())


def test_the_map_follows_the_formula_where_it_divides_by_zero_doubles_or_cancels(backend):
    draw = random.Random(0)
    pole = root(pow(10, -1, P))
    pairs = [(0, 1), (pole, P - 1), (P - pole, 0), (5, 5), (5, P - 5)]
    pairs += [(draw.randrange(P), draw.randrange(P)) for _ in range(130)]
    assert mapped(backend, pairs) == [plus(image(u), image(v)) for u, v in pairs]


def test_no_messages_give_no_points():
    assert hash_to_curve([], TAG).shape == (0, 8)


def test_an_element_or_a_tag_out_of_range_is_refused():
    with pytest.raises(ValueError, match="not below the prime"):
        mapped("portable", [(1, P)])
    for tag in (b"", bytes(256)):
        with pytest.raises(ValueError, match="1 to 255 bytes"):
            hash_to_curve([b""], tag)
