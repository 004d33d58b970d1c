"""The public points g, and a layer's image, against Python's integers."""

import gc
import hashlib

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pcmm_torch import _native
from pcmm_torch._elgamal import compact
from pcmm_torch._elgamal.compact import PublicPoints, generators, image_hashes, image_of
from pcmm_torch._elgamal.points import P256
from pcmm_torch._plan.geometry import ConvGeometry, LinearGeometry
from pcmm_torch._plan.kernel import Kernel
from tests.elgamal.integers import P, combination, to_pair
from tests.plan.test_kernel import convolutions, uneven_same

B = 0x5AC635D8AA3A93E7B3EBBD55769886BC651D06B0CC53B0F63BCE3C3E27D2604B


def documented_generators(count):
    """As docs/formats.md says."""
    stream, found = hashlib.shake_256(b"PCMM-TORCH-V02-generators-P256").digest(32 * 400), []
    for start in range(0, len(stream), 32):
        x = int.from_bytes(stream[start : start + 32], "big")
        square = (x**3 - 3 * x + B) % P
        y = pow(square, (P + 1) // 4, P)
        if x < P and y * y % P == square:
            found.append((x, y if y % 2 == 0 else P - y))
    return found[:count]


@pytest.mark.parametrize("count", [1, 7, 150])
def test_the_generators_are_the_documented_ones_on_every_backend(backend, count):
    points = generators.__wrapped__(P256, count)
    assert [to_pair(point) for point in points] == documented_generators(count)


def test_a_string_past_the_prime_names_no_point():
    x = documented_generators(1)[0][0]
    small = next(x for x in range(99) if pow(x**3 - 3 * x + B, (P - 1) // 2, P) == 1)
    strings = b"".join(value.to_bytes(32, "big") for value in (small + P, x, small))
    assert [to_pair(point)[0] for point in _native.sift(P256.job(), strings)] == [x, small]


def test_a_hash_is_of_the_compressed_points_of_the_image():
    weights = np.array([[3, -1], [0, 0]])
    x, y = to_pair(combination(weights[0], generators(P256, 2)))
    encoded = bytes([2 + y % 2]) + x.to_bytes(32, "big") + bytes(33)
    hashes = image_hashes(Kernel(LinearGeometry(2, 2), weights))
    assert hashes["p256"] == hashlib.sha256(encoded).hexdigest()


@uneven_same
@given(convolutions(), st.sampled_from([0, 1, 37, 2**20 + 1]))
def test_a_convolutions_image_counts_channels_across_all_groups(case, factor):
    conv, _ = case
    geometry = ConvGeometry.of(conv)
    kernel = Kernel(geometry, conv.weight.long() * factor)
    rows = geometry.by_output(kernel.weights).reshape(geometry.out_channels, -1, geometry.taps)
    g = generators(P256, geometry.in_channels).reshape(geometry.groups, -1, 8)
    image = image_of(P256, kernel)._cipher.reshape(geometry.out_channels, geometry.taps, 8)
    for output in (0, geometry.out_channels - 1):
        own = g[output * geometry.groups // geometry.out_channels]
        for tap in (0, -1):
            assert np.array_equal(image[output, tap], combination(rows[output, :, tap], own))


def test_tables_are_kept_from_the_second_sample_on_and_within_a_cap(monkeypatch):
    gc.collect()
    taken = sum(map(len, compact._tabled.values()))
    monkeypatch.setattr(compact, "_MOST_TABLED", taken + 10)
    first, second = PublicPoints(P256, generators(P256, 6)), PublicPoints(P256, generators(P256, 5))

    def gains_tables(points):
        return points.for_samples(0) is not points.for_samples(1)

    assert [gains_tables(first) for _ in range(3)] == [False, True, False]
    assert not any(gains_tables(second) for _ in range(3))
    del first
    before = second._fixed
    assert second.for_samples(1) is not before
