"""The demo's two networks as torch modules, for training, tests and benchmarks."""

import json
import tempfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import nn

import pcmm_torch as pcmm
from pcmm_torch._bundle.torch_half import TorchHalf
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


def description(name: str) -> str:
    """What `export` records of the network. The demo, which has no torch, writes it as it is."""
    with tempfile.TemporaryDirectory() as folder:
        pcmm.export(pcmm.convert(trained(name), simulate=True), Path(folder, "net"), commit=False)
        half = TorchHalf(Path(folder, "net", "client.safetensors").read_bytes())
    return json.dumps(half.description.fields) + "\n"


if __name__ == "__main__":
    for each in ARCHITECTURES:
        (DATA / f"{each}.json").write_text(description(each))
