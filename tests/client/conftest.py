import pytest
from torch import nn

LAYERS = {
    "linear": lambda: (nn.Linear(6, 4), (3, 6)),
    "conv1d": lambda: (nn.Conv1d(6, 4, 3, padding=1, padding_mode="reflect"), (2, 6, 5)),
    "grouped": lambda: (nn.Conv2d(6, 4, 2, stride=2, padding=1, groups=2), (2, 6, 4, 3)),
    "depthwise": lambda: (nn.Conv2d(6, 6, 2, dilation=2, groups=6), (2, 6, 4, 4)),
    "conv3d": lambda: (nn.Conv3d(6, 2, (1, 2, 2)), (2, 6, 2, 2, 3)),
    "transposed": lambda: (nn.ConvTranspose2d(6, 4, 2, stride=2, groups=2), (2, 6, 2, 2)),
}


@pytest.fixture(params=LAYERS)
def each_layer(request, seed):
    """A layer of each kind with six input features, in float64, and the shape of a batch for it."""
    layer, shape = LAYERS[request.param]()
    return layer.double().requires_grad_(False), shape
