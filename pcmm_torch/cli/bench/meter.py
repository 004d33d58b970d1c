"""A link whose requests all go through bytes, and which meters their time and their size."""

import functools
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from ..._client.link import InProcess, Link
from ..._client.product import Compactness, Fit, Layer, Product
from ..._io.plain import Integers
from ..._plan.geometry import Shape

Post = Callable[[str, bytes, Shape, int], bytes]
"""From a layer's name, and a request's bytes, shape and key's bits, to the reply's bytes."""


class MeteredLink(Link):
    """Requests go to `post`, or else to the weights at hand. It is for one thread.

    Set-up counts under its own name, in `seconds` and in `bytes`, and under no other.
    """

    def __init__(
        self, post: Post | None = None, fit: Fit | None = None, *, compact: Compactness = "auto"
    ) -> None:
        super().__init__(transport=self._exchange, fit=fit, compact=compact)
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

    def product_for(self, layer: Layer, shape: Shape) -> Product:
        self._clock, self._setting_up, sent = time.perf_counter(), True, self.bytes["set_up"]
        product = super().product_for(layer, shape)
        if self.bytes["set_up"] > sent:
            self._lap("set_up")
        self._setting_up = False

        @functools.wraps(product)
        def timed(layer: Layer, integers: Integers, bound: int) -> Integers:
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
            reply = self._post(name, sent, request._shape, request._scheme.key_bits)
        self._lap("multiply")
        if self._setting_up:
            self.bytes.update(set_up=len(sent) + len(reply))
        else:
            self.first_request = self.first_request or sent
            self.bytes.update(up=len(sent), down=len(reply))
        return request.from_bytes(reply)
