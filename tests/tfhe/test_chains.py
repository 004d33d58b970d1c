from collections import Counter
from statistics import mean

from hypothesis import given
from hypothesis import strategies as st

from pcmm_torch.tfhe._chains import shortest_chains, windows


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


def test_a_full_window_averages_at_most_3_10_additions():
    # Whatever its 12 bits, a window may be taken as it is, or less 2**12 with a carry to the next.
    chains = shortest_chains()
    assert mean(min(len(chains[k]), len(chains[4096 - k])) for k in range(1, 4096, 2)) <= 3.10
    assert mean(additions(k) for k in range(1, 4096)) <= 3.10


def test_the_papers_long_scalar_is_cut_no_worse_than_in_its_figure_3():
    chains = shortest_chains()
    assert additions(950048719935) <= sum(len(chains[k]) for k in (885, 3247, 1087)) + 2


@given(st.integers(-(2**64), 2**64))
def test_windows_sum_to_the_scalar(scalar):
    cut = windows(scalar)
    assert sum(window << shift for window, shift in cut) == scalar
    assert all(window % 2 and abs(window) < 4096 for window, _ in cut)
