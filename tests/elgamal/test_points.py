"""Every backend of P-256 against published vectors, OpenSSL, MIRACL and Python's integers."""

import random
import re

import numpy as np
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

import pcmm_torch as pcmm
from pcmm_torch import _native
from pcmm_torch._elgamal.points import P256, ElGamal

P = 2**256 - 2**224 + 2**192 + 2**96 - 1
B = 0x5AC635D8AA3A93E7B3EBBD55769886BC651D06B0CC53B0F63BCE3C3E27D2604B
ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
INFINITY = (0, 0)


def packed(points):
    data = b"".join(c.to_bytes(32, "little") for point in points for c in point)
    return np.frombuffer(data, np.uint64).reshape(-1, 8).copy()


def unpacked(array):
    numbers = [int.from_bytes(words.tobytes(), "little") for words in array.reshape(-1, 4)]
    return list(zip(numbers[::2], numbers[1::2], strict=True))


def openssl_key(scalar):
    return ec.derive_private_key(scalar % ORDER, ec.SECP256R1())


def openssl_multiple(scalar):
    if scalar % ORDER == 0:
        return INFINITY
    numbers = openssl_key(scalar).public_key().public_numbers()
    return numbers.x, numbers.y


def textbook_sum(a, b):
    if INFINITY in (a, b):
        return a if b == INFINITY else b
    if a[0] == b[0] and a[1] != b[1]:
        return INFINITY
    rise, run = (3 * a[0] ** 2 - 3, 2 * a[1]) if a == b else (a[1] - b[1], a[0] - b[0])
    slope = rise * pow(run, -1, P)
    x = (slope**2 - a[0] - b[0]) % P
    return x, (slope * (a[0] - x) - a[1]) % P


def point_at(x):
    square = (x**3 - 3 * x + B) % P
    y = pow(square, (P + 1) // 4, P)
    return (x, y) if y * y % P == square else None


def fixed_base(backend, scalars):
    data = np.frombuffer(b"".join(k.to_bytes(32) for k in scalars), np.uint8).reshape(-1, 32)
    return unpacked(_native.multiply_base(P256.job(), _native.BaseTable(backend), data))


def variable_base(points, scalar):
    return unpacked(_native.multiply(P256.job(), packed(points), scalar.to_bytes(32)))


def test_multiples_of_the_generator_are_the_published_ones(backend, test_data):
    text = (test_data / "p256" / "multiples.txt").read_text()
    rows = re.findall(r"k = (\d+)\s+x = (\w+)\s+y = (\w+)", text)
    scalars = [int(k) for k, _, _ in rows]
    expected = [(int(x, 16), int(y, 16)) for _, x, y in rows]
    assert len(rows) == text.count("k = ") > 50
    assert fixed_base(backend, scalars) == expected
    assert [variable_base(expected[:1], k)[0] for k in scalars] == expected


def test_multiples_are_openssls_for_random_and_extreme_scalars(backend):
    draw = random.Random(0)
    scalars = [*range(34), *range(ORDER - 65, ORDER + 66), 2**256 - 1, 2**255, 2**255 - 1]
    scalars += [draw.getrandbits(bits) for bits in range(4, 257, 7)]
    assert fixed_base(backend, scalars) == [openssl_multiple(k) for k in scalars]
    bases = [0, 1, draw.randrange(ORDER)]
    points = [openssl_multiple(base) for base in bases]
    for k in scalars:
        assert variable_base(points, k) == [openssl_multiple(k * base) for base in bases]


def test_sums_are_right_where_a_limb_of_any_field_is_all_ones_or_zeros(backend):
    limbs = [(64, 256), (52, 260), (29, 261)]  # each field's limb and Montgomery factor, in bits
    xs = [
        (sign * 2**position + nudge) * pow(2, -factor, P) % P
        for width, factor in limbs
        for position in range(0, 257, width)
        for sign in (1, -1)
        for nudge in (-1, 0)
    ]
    points = [point for x in [0, *range(P - 4, P), *xs] if (point := point_at(x))]
    points += [INFINITY, *((x, P - y) for x, y in points[:8])]
    left, right = zip(*((a, b) for a in points for b in points), strict=True)
    sums = unpacked(_native.add(P256.job(), packed(left), packed(right)))
    assert sums == list(map(textbook_sum, left, right))


def test_points_are_compressed_as_openssl_compresses_them(backend):
    scalars = range(1, 60)
    form = serialization.Encoding.X962, serialization.PublicFormat.CompressedPoint
    expected = bytes(33) + b"".join(
        openssl_key(k).public_key().public_bytes(*form) for k in scalars
    )
    points = [INFINITY, *map(openssl_multiple, scalars)]
    assert P256.encode(packed(points)).tobytes() == expected
    assert unpacked(P256.decode(np.frombuffer(expected, np.uint8).reshape(-1, 33))) == points


@pytest.mark.parametrize(
    ("prefix", "x", "cause"),
    [(2, 1, "not on the curve"), (3, P, "not below"), (4, 5, "byte 4"), (0, 5, "byte 0")],
)
def test_bytes_that_are_no_point_are_refused(backend, prefix, x, cause):
    with pytest.raises(pcmm.FormatError, match=cause):
        P256.decode(np.frombuffer(bytes([prefix]) + x.to_bytes(32), np.uint8))


def test_a_ciphertext_is_textbook_elgamal(backend):
    secret, values = 0xC0FFEE**9, [0, 1, -1, 2**40, -(2**40)]
    public_key = P256.encode(packed([openssl_multiple(secret)])).tobytes()
    cipher = unpacked(ElGamal(P256, public_key).encrypt(np.array(values), 2**40))
    for value, c1, c2 in zip(values, cipher[::2], cipher[1::2], strict=True):
        mask = textbook_sum(c2, openssl_multiple(-value))
        sender = ec.EllipticCurvePublicNumbers(*c1, ec.SECP256R1()).public_key()
        assert mask[0].to_bytes(32) == openssl_key(secret).exchange(ec.ECDH(), sender)


@pytest.mark.skipif("miracl" not in pcmm.backends(), reason="MIRACL is built only with cargo")
@pytest.mark.parametrize("columns", [1, 13])
def test_a_product_is_miracls_point_for_point(backend, columns):
    draw = np.random.default_rng(0)
    program, _ = _native.Program.from_dense(draw.integers(-127, 128, (24, 40)), "auto")
    multiples = draw.integers(-3, 4, 40 * columns * 2).tolist()  # many equal, opposite or infinite
    source = packed(map(openssl_multiple, multiples)).reshape(40, columns, 2, 8)

    def product():
        target = np.empty((24, columns, 2, 8), np.uint64)
        inputs, outputs = ((np.arange(n) * columns, np.arange(columns)) for n in (40, 24))
        P256.run(program, source, inputs, target, outputs)
        return target

    ours = product()
    with pcmm.use_backend("miracl"):
        assert np.array_equal(ours, product())
