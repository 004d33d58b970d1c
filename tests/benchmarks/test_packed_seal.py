"""The coefficient-packed SEAL baseline is exact, whatever the shape of its blocks."""

import numpy as np
import pytest

from pcmm_torch.cli.bench.workloads import inputs, signed_weights

pytest.importorskip("tenseal")

from benchmarks.peers import packed_seal


@pytest.mark.parametrize("block", [(1, 1, 1), (2, 3, 2), (5, 7, 3), (8, 32, 8), (1, 2048, 1)])
def test_blocks_need_not_divide_the_matrices(block):
    weights, values = signed_weights(5, 7), inputs(7, 3)
    scheme = packed_seal.PackedSeal(weights, 3, block)
    reply = scheme.multiply(scheme.receive(scheme.encrypt(values)))
    assert np.array_equal(scheme.decrypt(reply), weights @ values)


def test_the_largest_results_do_not_wrap():
    weights, values = np.full((2, 784), 127) * [[1], [-1]], np.full((784, 1), 127)
    scheme = packed_seal.PackedSeal(weights, 1)
    reply = scheme.multiply(scheme.receive(scheme.encrypt(values)))
    assert np.array_equal(scheme.decrypt(reply), weights @ values)


def test_an_inner_product_too_long_for_one_reduction_is_refused():
    with pytest.raises(ValueError, match="overflow"):
        packed_seal.PackedSeal(np.ones((1, 1025), int), 1, (1, 1, 1))
