import pytest

from pcmm_torch.tfhe._arithmetic import total
from pcmm_torch.tfhe._circuit import MAX_QUADRATIC_WEIGHT, Circuit, Digit, Number, Wire
from tests.tfhe import model


def test_a_long_sum_skips_refreshes_while_its_noise_stays_within_the_limit():
    _, bootstrapper = model.evaluate(total, [model.unknown(8) for _ in range(12)])
    assert 150 < bootstrapper.heaviest <= MAX_QUADRATIC_WEIGHT
    assert sum(bootstrapper.batches) < 11 * 2 * 8


def test_weights_on_one_ciphertext_are_merged_before_they_are_squared():
    circuit = Circuit()
    x, y = model.unknown(2).digits
    twin = circuit.input(x), circuit.input(Digit(1, Wire(x.wire.ciphertext)))
    circuit.lookup(lambda value: int(value > 0), [(8, x), (7, y)])
    with pytest.raises(AssertionError, match="quadratic weight 226"):
        circuit.lookup(lambda v: (v == 1) - (v == -1), [(8, twin[0]), (7, twin[1]), (1, y)])


def test_a_bootstrap_that_repeats_an_input_is_given_noise_of_its_own():
    forms = model.all_forms(3)
    a, b, c = model.number_of(forms).digits

    def either(circuit):
        return Number([circuit.lookup(lambda value: int(value > 0), [(1, a), (1, b)])])

    [earlier] = model.evaluate(either)[0].digits

    def both(circuit):
        terms = [(8, earlier), (7, either(circuit).digits[0]), (1, c)]
        return Number([circuit.lookup(lambda value: int(value == 1), terms)])

    result, bootstrapper = model.evaluate(both)
    assert bootstrapper.batches == [1, 1, 1]
    assert model.read(result, 27) == [int(a + b <= 0 and c == 1) for a, b, c in forms]


def test_a_function_that_no_bootstrap_gives_is_refused():
    terms = [(1 << place, digit) for place, digit in enumerate(model.unknown(4).digits)]
    with pytest.raises(AssertionError, match="no bootstrap gives"):
        Circuit().lookup(lambda value: value % 2, terms)
