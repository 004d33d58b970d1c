from collections import Counter
from statistics import mean

from hypothesis import given
from hypothesis import strategies as st

from pcmm_torch.tfhe._arithmetic import shortest_chains, windows


def additions(scalar):
    cut = windows(scalar)
    return sum(len(shortest_chains()[abs(window)]) for window, _ in cut) + len(cut) - 1


def test_every_chain_reaches_its_number_from_one():
    chains = shortest_chains()
    assert list(chains) == list(range(1, 4096, 2))
    for target, chain in chains.items():
        reached = [1]
        for step in chain:
            assert {step.a, step.b} <= set(reached)
            total = step.a_sign * step.a * 2**step.shift + step.b_sign * step.b
            assert total == step.value * 2**step.drop
            reached.append(step.value)
        assert reached[-1] == target


def test_chains_are_as_short_as_the_papers():
    lengths = {target: len(chain) for target, chain in shortest_chains().items()}
    assert max(lengths.values()) == 4
    # The paper's footnote 4 lists these as hard to find.
    hard = [805, 1173, 1209, 1305, 1353, 1377, 1595, 1605, 1695, 1743, 2585, 3129, 3143, 3195]
    assert Counter(lengths[k] for k in [*hard, 3205, 3633, 3717, 3813]) == {3: 18}


def koyama_tsuruoka(number):
    """Their signed digits, lowest first. A stretch rich in ones is written as a difference."""
    bits = [number >> place & 1 for place in range(number.bit_length())]
    digits, inside, balance, extreme, turn = [], 0, 0, 0, 0

    def switch():
        digits.extend(bit - inside for bit in bits[len(digits) : turn])
        digits.append(1 if inside else -1)
        return 1 - inside

    for place, bit in enumerate(bits[:-1], 1):
        balance += 2 * bit - 1
        gain = extreme - balance if inside else balance - extreme
        if gain >= 3:
            inside = switch()
        if not 0 <= gain < 3:
            extreme, turn = balance, place
    if inside and extreme > balance:
        inside = switch()
    digits += [*(bit - inside for bit in bits[len(digits) :]), inside]
    assert sum(digit << place for place, digit in enumerate(digits)) == number
    return digits


def test_the_papers_windows_average_at_most_3_10_additions():
    # As in its Appendix B, which counts 5558 additions for 1792 windows.
    recoded = (koyama_tsuruoka(k)[:12] for k in range(1, 4096, 2))
    papers = {abs(sum(digit << place for place, digit in enumerate(row))) for row in recoded}
    assert len(papers) == 1792
    assert sum(len(shortest_chains()[window]) for window in papers) <= 5558


def test_any_scalar_of_12_bits_averages_fewer():
    assert mean(additions(k) for k in range(1, 4096)) < 2.91


def test_the_papers_long_scalar_is_cut_no_worse_than_in_its_figure_3():
    chains = shortest_chains()
    assert additions(950048719935) <= sum(len(chains[k]) for k in (885, 3247, 1087)) + 2


@given(st.integers(-(2**64), 2**64))
def test_windows_sum_to_the_scalar(scalar):
    cut = windows(scalar)
    assert sum(window << shift for window, shift in cut) == scalar
    assert all(window % 2 and abs(window) < 4096 for window, _ in cut)
