"""Two small MNIST classifiers. Both take (batch, 1, 28, 28) pixels between 0 and 1."""

from collections import OrderedDict
from collections.abc import Collection

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import nn

from . import DATA


def mlp() -> nn.Module:
    return nn.Sequential(
        OrderedDict(
            flatten=nn.Flatten(),
            hidden=nn.Linear(784, 128),
            relu=nn.ReLU(),
            scores=nn.Linear(128, 10),
        )
    )


def cnn() -> nn.Module:
    """Strides in place of pooling, since every output of a layer has to be decrypted."""
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(1, 8, 5, stride=2),
            relu1=nn.ReLU(),
            conv2=nn.Conv2d(8, 16, 5, stride=2),
            relu2=nn.ReLU(),
            flatten=nn.Flatten(),
            scores=nn.Linear(256, 10),
        )
    )


ARCHITECTURES = {"mlp": mlp, "cnn": cnn}


def architecture_with(layers: Collection[str]) -> str | None:
    """The name of the network whose linear layers have these names."""
    for name, build in ARCHITECTURES.items():
        if {key.rpartition(".")[0] for key in build().state_dict()} == set(layers):
            return name
    return None


def trained(name: str) -> nn.Module:
    """The network `name` with its shipped weights, in eval mode."""
    model = ARCHITECTURES[name]()
    model.load_state_dict(load_file(DATA / f"{name}.safetensors"))
    return model.eval()


def as_input(images: NDArray[np.uint8]) -> torch.Tensor:
    """Images of shape (count, 28, 28) as the networks take them."""
    return torch.tensor(images).unsqueeze(1) / 255
