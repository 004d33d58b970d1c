"""This package as a scheme to be measured: its tensors, and a link that meters time and bytes."""

import functools
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from ..._client.links import InProcess, Link
from ..._client.product import Compactness, Fit, Product, ServedLayer
from ..._elgamal.keys import SecretKey
from ..._io.plain import Integers
from ..._plan.geometry import LinearGeometry, Shape
from ..._plan.kernel import Kernel
from ..._plan.scheme import DEFAULT_CURVE
from ..._tensor.products import Plan
from ..._tensor.tensor import EncryptedTensor
from .workloads import LARGEST_INPUT, Matrix, Scheme, Stepwise, Trip

Post = Callable[[str, bytes], bytes]
"""From a layer's name and a request's bytes to the reply's bytes."""


class MeteredLink(Link):
    """Requests go to `post`, or else to the weights at hand. It is for one thread.

    A layer's image and its set-up count as "set_up", in `seconds` and in `bytes`, and as no other.
    """

    def __init__(
        self,
        post: Post | None = None,
        fit: Fit | None = None,
        *,
        compact: Compactness = "auto",
        curve: str = DEFAULT_CURVE,
    ) -> None:
        super().__init__(transport=self._exchange, fit=fit, compact=compact, curve=curve)
        self._post, self._clock, self._setting_up = post, 0.0, False
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self.bytes: Counter[str] = Counter()
        self.first_request = b""

    def reset(self) -> None:
        """Forget all but the set-up, which later calls still rest on."""
        self.seconds = defaultdict(float, set_up=self.seconds["set_up"])
        self.bytes = Counter(set_up=self.bytes["set_up"])

    def _lap(self, phase: str) -> None:
        """The time since the last lap was spent on `phase`."""
        start, self._clock = self._clock, time.perf_counter()
        self.seconds["set_up" if self._setting_up else phase] += self._clock - start

    def product_for(self, layer: ServedLayer, shape: Shape) -> Product:
        self._clock, self._setting_up, sent = time.perf_counter(), True, self.bytes["set_up"]
        product = super().product_for(layer, shape)
        if self.bytes["set_up"] > sent:
            self._lap("set_up")
        self._setting_up = False

        @functools.wraps(product)
        def timed(layer: ServedLayer, integers: Integers, bound: int) -> Integers:
            self._clock = time.perf_counter()
            result = product(layer, integers, bound)
            self._lap("decrypt")
            return result

        return timed

    def _exchange(self, name: str, request: Any) -> Any:
        sent = request.to_bytes()
        self._lap("encrypt")
        if self._post is None:
            received = request.from_bytes(sent)
            self._lap("receive")
            reply = InProcess(self.kernels)(name, received).to_bytes()
        else:
            reply = self._post(name, sent)
        self._lap("multiply")
        if self._setting_up:
            self.bytes.update(set_up=len(sent) + len(reply))
        else:
            self.first_request = self.first_request or sent
            self.bytes.update(up=len(sent), down=len(reply))
        return request.from_bytes(reply)


class ElGamal(Stepwise):
    """Ordinary ciphertexts, through the public interface. The public key is in each request."""

    def __init__(self, weights: Matrix, columns: int, curve: str = DEFAULT_CURVE) -> None:
        self._key = SecretKey.generate(curve=curve)
        self._plan = Plan.compile(weights)

    def encrypt(self, values: Matrix) -> list[bytes]:
        encrypted = self._key.public_key.encrypt(values, max_abs=LARGEST_INPUT)
        return [encrypted.to_bytes()]

    def receive(self, request: list[bytes]) -> EncryptedTensor:
        return EncryptedTensor.from_bytes(request[0])

    def multiply(self, received: EncryptedTensor) -> list[bytes]:
        return [(self._plan @ received).to_bytes()]  # which re-randomises

    def decrypt(self, reply: list[bytes]) -> Matrix:
        return self._key.decrypt_to_numpy(EncryptedTensor.from_bytes(reply[0]))


class Compact(Scheme):
    """Compact ciphertexts, as a model sends them. The first trip does the set-up."""

    def __init__(self, weights: Matrix, columns: int, curve: str = DEFAULT_CURVE) -> None:
        kernel = Kernel(LinearGeometry(*weights.shape[::-1]), weights)
        kernel.matrix.compiled()
        self._layer = ServedLayer("workload", kernel.geometry, kernel.gain)
        self._link = MeteredLink(compact=True, curve=curve)
        self._link.kernels[self._layer.name] = kernel

    def trip(self, values: Matrix) -> Trip:
        link, samples = self._link, values.T
        link.reset()
        link.seconds.clear()  # only the trip that does the set-up reports it
        result = link.product_for(self._layer, samples.shape)(self._layer, samples, LARGEST_INPUT)
        return Trip(result.T, link.seconds, link.bytes["up"], link.bytes["down"])
