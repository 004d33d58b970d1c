"""The shipped networks and digits, and their accuracy on MNIST's test set when encrypted."""

import numpy as np
import pytest
import torch

import pcmm_torch as pcmm
from models.networks import as_input, trained
from pcmm_torch.cli.mnist import DATA
from pcmm_torch.cli.mnist.digits import load_digits

LEAST_CORRECT = {"cnn": 9700, "mlp": 9400}
MOST_LOST = {8: 30, 4: 100}

each_network = pytest.mark.parametrize("name", LEAST_CORRECT)
each_width = pytest.mark.parametrize("bits", MOST_LOST)


@pytest.fixture(scope="module")
def test_set(test_data):
    images, labels = load_digits(test_data / "mnist")
    return as_input(images), torch.tensor(labels)


@torch.no_grad()
def scores(model, images):
    return torch.cat([model(batch) for batch in images.split(250)])


def correct(outputs, labels):
    return int((outputs.argmax(1) == labels).sum())


def test_the_sample_has_20_of_each_digit_in_mixed_order():
    _, labels = load_digits(DATA)
    assert np.bincount(labels).tolist() == [20] * 10
    assert len(set(labels[:20])) > 5


def test_weights_and_digits_take_under_a_megabyte():
    assert 400_000 < sum(path.stat().st_size for path in DATA.glob("*.*")) < 1_000_000


@each_network
def test_float_networks_are_accurate(test_set, name):
    images, labels = test_set
    assert correct(scores(trained(name), images), labels) >= LEAST_CORRECT[name]


@each_network
@each_width
def test_rounding_costs_little_accuracy(test_set, name, bits):
    images, labels = test_set
    model = trained(name)
    rounded = scores(pcmm.convert(model, weight_bits=bits, simulate=True), images)
    assert abs(correct(scores(model, images), labels) - correct(rounded, labels)) <= MOST_LOST[bits]


@each_network
@each_width
@pytest.mark.parametrize("count", [8, pytest.param(10000, marks=pytest.mark.slow)])
def test_encrypted_scores_are_the_simulated_ones_bit_for_bit(test_set, name, bits, count):
    images = test_set[0][:count]
    model = trained(name)
    encrypted = scores(pcmm.convert(model, weight_bits=bits), images)
    simulated = scores(pcmm.convert(model, weight_bits=bits, simulate=True), images)
    assert encrypted.shape == (count, 10)
    assert torch.equal(encrypted, simulated)
