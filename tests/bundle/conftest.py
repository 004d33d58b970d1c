import pytest
import torch
from torch import nn

import pcmm_torch as pcmm


def small_net():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(4 * 5 * 5, 3),
    )


@pytest.fixture
def make_net():
    return small_net


@pytest.fixture
def images():
    return torch.randn(3, 2, 5, 5)


@pytest.fixture
def private():
    net = small_net()
    net(torch.randn(8, 2, 5, 5))  # moves the running statistics
    return pcmm.convert(net)


@pytest.fixture
def bundle(private, tmp_path):
    pcmm.export(private, tmp_path / "net.pcmm")
    return tmp_path / "net.pcmm"
