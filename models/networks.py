"""The demo's two networks as torch modules, for training, tests and benchmarks."""

from collections import OrderedDict

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import nn

from pcmm_torch._plan.geometry import ConvGeometry, Geometry
from pcmm_torch.cli.mnist import DATA
from pcmm_torch.cli.mnist.networks import ARCHITECTURES


def _module(step: Geometry | str) -> nn.Module:
    if isinstance(step, str):
        return getattr(nn, step)()
    if isinstance(step, ConvGeometry):
        return nn.Conv2d(step.in_channels, step.out_channels, step.kernel_size, step.stride)
    return nn.Linear(*step.weight_shape[::-1])


def untrained(name: str) -> nn.Module:
    """The network "mlp" or "cnn"."""
    return nn.Sequential(OrderedDict((k, _module(step)) for k, step in ARCHITECTURES[name].items()))


def trained(name: str) -> nn.Module:
    """With its shipped weights, in eval mode."""
    model = untrained(name)
    model.load_state_dict(load_file(DATA / f"{name}.safetensors"))
    return model.eval()


def as_input(images: NDArray[np.uint8]) -> torch.Tensor:
    """Images of shape (count, 28, 28) as the networks take them."""
    return torch.tensor(images).unsqueeze(1) / 255
