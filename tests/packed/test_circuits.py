"""The algorithms on plain slots: right at every shape, and at the papers' costs."""

import math

import numpy as np
import pytest
import scipy.sparse
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from pcmm_torch.packed import Matmul, SparseMatvec
from pcmm_torch.packed._bicyclic import bicyclic, permute
from pcmm_torch.packed._methods import METHODS, LongRotation, choose, price
from pcmm_torch.packed._slots import SLOTS, rehearse, route, segments, sum_rotations
from pcmm_torch.packed._sparse import Aggregation, Chunk, Cssc
from tests.packed.plain_slots import Plain, PlainSlots

size = st.integers(1, 24)
few_slots = st.sampled_from([16, 64, 256])


def check_product(circuit):
    n, m, p = circuit.sizes
    random = np.random.default_rng(circuit.sizes)
    a, b = random.integers(-99, 100, (n, m)), random.integers(-99, 100, (m, p))
    machine = PlainSlots(circuit.slots)
    assert machine.run(circuit, a, b, circuit.layout) == dict(enumerate((a @ b).ravel()))
    return machine


def cost(*sizes, **options):
    return Matmul(*sizes, max_abs=(1, 1), **options).cost


def test_the_encoding_is_the_papers_example_and_its_own_transpose():
    a = np.arange(10).reshape(2, 5)
    encoded = a.ravel()[bicyclic(np.arange(10), (2, 5), (2, 5))]
    assert encoded.tolist() == [0, 6, 2, 8, 4, 5, 1, 7, 3, 9]
    assert np.array_equal(a.T.ravel()[bicyclic(np.arange(10), (5, 2), (5, 2))], encoded)


@pytest.mark.parametrize("method", ["auto", *METHODS])
@given(size, size, size, few_slots)
def test_every_method_multiplies_any_shape(method, n, m, p, slots):
    slots = {"bmm1": 2048, "bmm2": 32768}.get(method, slots)
    name, circuit = choose((n, m, p), method, None, True, slots)
    machine = check_product(circuit)
    counted, predicted = rehearse(circuit)[0], circuit.predict()
    assert (counted.multiplications, counted.masks) == (machine.multiplications, machine.masks)
    assert counted.ciphertexts == predicted.ciphertexts
    assert counted.multiplications == predicted.multiplications
    if name != "bmm3":
        assert counted == predicted
        assert counted.rotations == machine.rotations


@pytest.mark.parametrize(("method", "slots"), [("bmm1", 2048), ("bmm2", 32768), ("bmm3", 32)])
@given(size, size, size)
def test_the_server_can_repeat_untiled_operands(method, slots, n, m, p):
    _, circuit = choose((n, m, p), method, None, False, slots)
    check_product(circuit)
    if method != "bmm3":
        assert rehearse(circuit)[0] == circuit.predict()


@pytest.mark.parametrize("tiled", [True, False])
@pytest.mark.parametrize("method", ["bmm1", "bmm2"])
@given(size, size, size)
def test_a_block_may_fill_the_last_slot(method, tiled, n, m, p):
    _, roomy = choose((n, m, p), method, None, tiled, 2**20)
    check_product(choose((n, m, p), method, roomy.block, tiled, roomy.slots_needed())[1])


@given(st.integers(1, 300), st.integers(1, 300), st.integers(1, 300))
@settings(max_examples=10)
def test_auto_is_no_dearer_than_any_method(n, m, p):
    best = price(choose((n, m, p), "auto", None, True, SLOTS)[1])
    for method in METHODS[2:]:
        assert best <= price(choose((n, m, p), method, None, True, SLOTS)[1])


def test_auto_takes_a_dearer_circuit_to_stay_within_the_limit(monkeypatch):
    assert max(cost(128, 128, 128).ciphertexts) > 8
    monkeypatch.setenv("PCMM_MAX_ELEMENTS", str(8 * SLOTS))
    assert max(cost(128, 128, 128).ciphertexts) <= 8


@given(st.integers(1, 70), st.integers(0, 200), st.integers(1, 100))
def test_a_long_rotation_reads_on_from_its_offset(length, offset, width):
    machine, vector = PlainSlots(8), np.arange(1, length + 1)
    rotation = LongRotation(machine, machine.fill(vector, segments(length, 8)), length, 8, [3])
    for start in (offset, offset + 3):
        window = np.concatenate([x.values for x in rotation.window(start, width)])
        assert np.array_equal(window[:width], vector[(np.arange(width) + start) % length])


@given(st.integers(1, 60))
def test_repeat_takes_log_plus_popcount_rotations(times):
    machine = PlainSlots(256)
    (x,) = machine.fill([1, 2, 3], [np.arange(3)])
    repeated = sum_rotations(machine, x, -3, times)
    assert repeated.values.tolist() == [1, 2, 3] * times + [0] * (256 - 3 * times)
    assert machine.rotations == math.floor(math.log2(times)) + times.bit_count() - 1


@given(st.integers(-10_000, 10_000))
def test_a_step_without_a_key_is_a_few_signed_powers_of_two(step):
    parts = route(step, frozenset(), SLOTS)
    assert (sum(parts) - step) % SLOTS == 0
    assert len(parts) <= 6
    assert all(min(part, SLOTS - part).bit_count() == 1 for part in parts)


@given(size, size)
def test_switching_reaches_bicyclic_order_in_about_two_roots_of_rotations(n, m):
    assume(math.gcd(n, m) == 1)
    machine, cyclic = PlainSlots(1024), np.arange(n * m)
    rows = bicyclic(cyclic, (n, m), (n, m))
    x = permute(machine, Plain(np.arange(1, 1025)), rows, cyclic, n * m, 1024)
    assert x.values.tolist() == [k % n * m + k % m + 1 for k in cyclic] + [0] * (1024 - n * m)
    assert x.masks == 1
    assert machine.masks == len(set((rows - cyclic) % 1024))
    assert machine.rotations <= 2.5 * math.sqrt(2 * n * m)


def test_bmm_one_costs_m_multiplications_and_two_m_rotations():
    paper = cost(43, 45, 44, method="bmm1", tiled=False)
    assert (paper.multiplications, paper.masks, paper.mask_depth) == (45, 0, 0)
    assert paper.rotations == 2 * 45 <= 2 * 45 + 2
    assert cost(43, 45, 44, method="bmm1").rotations == 2 * 45 - 2
    assert len(Matmul(43, 45, 44, max_abs=(1, 1), method="bmm1")._rotation_steps) <= 3


def test_bmm_two_costs_one_multiplication_and_a_mask_unless_m_is_a_power_of_two():
    paper = cost(15, 16, 17, method="bmm2", tiled=False)
    assert (paper.multiplications, paper.masks, paper.rotations, paper.mask_depth) == (1, 0, 15, 0)
    assert cost(15, 16, 17, method="bmm2").rotations == 4
    odd = cost(14, 17, 15, method="bmm2", block=(14, 17, 15))
    assert (odd.multiplications, odd.masks, odd.rotations, odd.mask_depth) == (1, 1, 5, 1)


def test_bmm_three_costs_m_multiplications_for_each_segment():
    paper = cost(256, 259, 257, method="bmm3")
    assert (paper.multiplications, paper.mask_depth) == (259 * 17, 1)
    assert paper.ciphertexts == (17, 17, 17)
    assert paper.masks <= (4 * 17 + 2) * 259 + 256 + 257


def test_seglks_costs_what_table_five_says():
    n, m, p = 32, 33, 13847
    paper = cost(n, m, p, method="seglks")
    assert paper.multiplications == n * m * math.ceil(p / SLOTS)
    assert paper.masks == n * m * (1 + 1 / 8)
    assert paper.rotations == n * m * (math.log2(SLOTS / 8) / 8 + math.log2(8))
    assert paper.mask_depth == 2
    assert cost(p, m, n, method="seglks").rotations == paper.rotations


def test_strassen_takes_seven_products_for_eight():
    options = {"block": (32, 35, 33)}
    plain = cost(128, 128, 128, method="block-bmm1", **options)
    strassen = cost(128, 128, 128, method="strassen-bmm1", **options)
    assert (plain.multiplications, strassen.multiplications) == (35 * 8**2, 35 * 7**2)
    assert plain.rotations == strassen.rotations == 34 * 32 < 2 * (35 + 1) * 7**2
    assert (strassen.masks, strassen.mask_depth) == (0, 0)


def test_cssc_sorts_rows_aligns_them_left_and_reads_by_column():
    cssc = Cssc.from_row_starts(np.array([0, 1, 4, 4, 6]), slots=6)
    assert cssc.row_map.tolist() == [1, 3, 0]
    assert cssc.chunks == (Chunk(0, 3, 2), Chunk(0, 1, 1))
    assert cssc.entries.tolist() == [1, 4, 0, 2, 5, -1, 3]


@given(st.integers(1, 50), st.integers(1, 50), st.floats(0, 1), st.sampled_from([4, 16, 64]))
@settings(max_examples=100)
def test_cssc_multiplies_any_pattern_within_the_papers_cost(rows, columns, density, slots):
    random = np.random.default_rng([rows, columns])
    kept = random.random((rows, columns)) < density * random.random((rows, 1))
    a, x = random.integers(1, 100, kept.shape) * kept, random.integers(-99, 100, columns)
    csr = scipy.sparse.csr_array(a)
    cssc = Cssc.from_row_starts(csr.indptr.astype(np.int64), slots)
    circuit, machine = Aggregation(cssc.chunks, slots), PlainSlots(slots)
    layouts = {
        "left": circuit.cut(cssc.entries),
        "right": circuit.cut(np.append(csr.indices, -1)[cssc.entries]),
        "product": [cssc.row_map[band] for band in segments(len(cssc.row_map), slots)],
    }
    found = machine.run(circuit, csr.data, x, layouts.get)
    assert [found.get(row, 0) for row in range(rows)] == (a @ x).tolist()
    assert circuit.terms == kept.sum(axis=1).max()
    assert machine.masks <= machine.multiplications == len(cssc.chunks)
    assert machine.rotations <= sum(2 * math.log2(chunk.width) for chunk in cssc.chunks)


def test_a_job_with_many_steps_needs_few_keys():
    job = SparseMatvec.from_matrix(np.tri(1000, dtype=np.int8), max_abs=(1, 1))
    assert job.cost.multiplications > 100
    assert len(job._rotation_steps) <= 32
