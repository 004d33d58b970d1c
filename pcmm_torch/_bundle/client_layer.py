"""The client's side of the layers, rebuilt from the manifest and the stored weight scales."""

import torch

from .._client.layer import ClientLayer
from .._client.link import Link
from .._display.terminal import inert
from .._errors import FormatError
from .._io.record import REMEDY
from .manifest import LayerFacts


def client_layer(layer: LayerFacts, scale: torch.Tensor, link: Link) -> ClientLayer:
    shape = layer.geometry.channel_shape[:1]
    if scale.dtype != torch.float64 or scale.shape != shape or not scale.isfinite().all():
        raise FormatError(
            f"the client half's scales for layer '{inert(layer.name, limit=200)}' are not "
            f"{shape[0]} finite float64 values. {REMEDY}"
        )
    bits = layer.weight_bits, layer.activation_bits
    return ClientLayer(layer.name, layer.geometry, layer.gain, scale, *bits, link)
