"""Refusals, and the sizing of a request from its header, so that one past the limits costs no work.

It knows the manifest and not the weights, so no refusal can show more of them than that does.
"""

import math

from fastapi import HTTPException
from fastapi.responses import JSONResponse

from .._bundle.manifest import LayerFacts
from .._bundle.protocol import FRAME_BYTES, PAILLIER_BITS, Cost, Limits, cost
from .._client.splitting import limbs_in_a_row
from .._elgamal.compact import image_bytes, image_request
from .._elgamal.points import CURVES, MAX_BOUND
from .._io.container import Container, peek
from .._io.limits import describe_integer
from .._plan.scheme import PAILLIER, is_elgamal
from .._tensor import tensor

RETRY_SECONDS = 1
GONE = 499
"""By custom, the status of a request whose client left. Only the log and the metrics see it."""


class Refusal(HTTPException):
    """An HTTP status with its reason. One that may pass by itself says when to try again.

    A `reason` that quotes the path or the body needs other words to be `logged` in its place.
    """

    def __init__(self, status: int, reason: str, logged: str | None = None) -> None:
        self.logged = logged or reason
        headers = {
            401: {"WWW-Authenticate": "Bearer"},
            408: {"Retry-After": str(RETRY_SECONDS)},
            503: {"Retry-After": str(RETRY_SECONDS)},
        }
        super().__init__(status, reason, headers.get(status))

    def response(self) -> JSONResponse:
        return JSONResponse({"detail": self.detail}, self.status_code, self.headers)


def admit(layer: LayerFacts, body: bytes, limits: Limits, *, paillier: bool) -> tuple[Cost, int]:
    """The cost of `body`, and its samples. It raises a `Refusal`, or the error of a parser."""
    # Parsing JSON holds the interpreter, so a long header would hold up health checks.
    if FRAME_BYTES < (length := int.from_bytes(body[:8], "little")) <= len(body):
        raise Refusal(400, f"the tensor's header has {length:,} bytes, over {FRAME_BYTES:,}")
    container = peek(body)
    header = tensor.header_of(container)
    if not header.compact:  # which has no key, scale or bound
        _check_ordinary(layer, header, container, paillier)
    shape = header.shape
    # An empty tensor weighs nothing, however long its other axes are.
    if 0 in shape:
        raise Refusal(422, f"the tensor of shape {shape} is empty; send a sample or more")
    asked = cost(layer, shape, header.key_bits, header.compact)._replace(body=len(body))
    if excess := limits.excess(asked):
        raise Refusal(413, f"the request asks for {excess}. Send fewer or smaller samples.")
    return asked, math.prod(shape[: -layer.geometry.sample_dims])


def rows_to_pay(layer: LayerFacts, body: bytes, samples: int) -> float:
    """What a request that was admitted takes of a quota. No word of the client's lowers it.

    The bundle fixes how many limbs a row has, and the image is known by its points, which are g.
    """
    header = tensor.header_of(container := peek(body))
    if header.compact and header.shape == layer.geometry.set_up_shape(1):
        curve = CURVES[tensor.compact_curve(container)]
        generators = image_bytes(image_request(curve, layer.geometry))
        if container.raw(header.array).data == generators:
            return 0
    return samples / limbs_in_a_row(layer)


def _check_ordinary(
    layer: LayerFacts, header: tensor.Header, container: Container, paillier: bool
) -> None:
    if not is_elgamal(header.scheme) and not (paillier and header.scheme == PAILLIER):
        raise Refusal(
            422,
            f"this server does not take the scheme {header.scheme!r}. Use a pcmm_torch.SecretKey, "
            "or start the server with --paillier.",
        )
    if header.scheme == PAILLIER and header.key_bits not in PAILLIER_BITS:
        raise Refusal(
            422,
            f"the Paillier key has {header.key_bits} bits, and this server takes "
            f"{PAILLIER_BITS[0]} to {PAILLIER_BITS[-1]}. Generate another key.",
        )
    if shape := container.shape("scale"):
        raise Refusal(
            422, f"the tensor has scales of shape {shape}. Send integers, and keep the scales."
        )
    decryptable = MAX_BOUND if is_elgamal(header.scheme) else 2 ** (header.key_bits - 2)
    if layer.gain * header.bound > decryptable:
        raise Refusal(
            422,
            f"the tensor's bound is {describe_integer(header.bound)}, and this layer's result can "
            f"be decrypted only for one up to {describe_integer(decryptable // layer.gain)}. Round "
            f"the values to within the manifest's input_bound, {layer.input_bound:,}.",
        )
