"""The key holder's end: a model whose linear layers are evaluated by `pcmm serve`."""

import bisect
import contextlib
import json
import math
import time
from collections.abc import Iterator

import torch
from torch import nn

from .._bundle import protocol
from .._bundle.manifest import LayerFacts, Manifest, check_digest
from .._bundle.protocol import FRAME_BYTES, Cost, Limits, cost
from .._deploy import build_client
from .._display.terminal import inert
from .._elgamal.keys import BaseSecretKey
from .._errors import FormatError, ServerError
from .._io.container import StrPath
from .._io.limits import LimitError, limit
from .._tensor import wire
from .._tensor.tensor import EncryptedTensor, require_encrypted
from .http import Refused, Transport
from .link import Evaluate

__all__: list[str] = []

_FIRST_WORK = 50_000_000  # about a second for a server, and well under a minute for a Raspberry Pi


class BadReply(ServerError, FormatError):
    """What a server sent is damaged, or is not what was asked for."""


def load_remote(
    url: str,
    *,
    model: nn.Module | None = None,
    key: BaseSecretKey | None = None,
    token: str | None = None,
    digest: str | None = None,
    ca_file: StrPath | None = None,
    timeout: float = 60,
) -> nn.Module:
    """`pcmm_torch.load` for a server's address."""
    remote = Remote(url, token=token, digest=digest, ca_file=ca_file, timeout=timeout)
    return remote.load(model=model, key=key)


class Remote:
    """An evaluator that is a server, held to the model that it had at first. It is thread-safe."""

    def __init__(
        self,
        url: str,
        *,
        token: str | None = None,
        digest: str | None = None,
        ca_file: StrPath | None = None,
        timeout: float = 60,
    ) -> None:
        self._transport = Transport(url, token=token, ca_file=ca_file, timeout=timeout)
        self.url = self._transport.url
        data = self._transport.request(protocol.MANIFEST, most=limit("max_header_bytes"))
        with self._checking("manifest"):
            self.manifest = Manifest.parse(data)
            check_digest(self.manifest, digest)
        self._transport.digest = self.manifest.digest
        numbered = enumerate(self.manifest.layers)
        self._paths = {name: protocol.LAYER.format(index=index) for index, name in numbered}
        self._limits = self._get_limits()
        self._work_per_second = 0.0

    def __repr__(self) -> str:
        return f"Remote({self.url!r}, digest={self.manifest.digest!r})"

    def load(self, *, model: nn.Module | None, key: BaseSecretKey | None) -> nn.Module:
        """Download the client half, and make of it a model that uses this server."""
        data = self._transport.request(protocol.CLIENT, most=self.manifest.client.size)
        with self._checking("client half"):
            return build_client(self.manifest, data, evaluator=self, model=model, key=key)

    def __call__(self, name: str, x: EncryptedTensor) -> EncryptedTensor:
        return self.in_pieces(self._evaluate, name, x)

    def exchange(self, name: str, request: bytes) -> bytes:
        """One request and its reply as bytes, which the caller must check."""
        header = wire.read_header(request)
        return self._post(name, request, header.shape, header.key_bits)

    def _post(self, name: str, request: bytes, shape: tuple[int, ...], key_bits: int) -> bytes:
        asked, start = cost(self.manifest.layer(name), shape, key_bits), time.monotonic()
        reply = self._transport.request(self._paths[name], request, most=asked.reply)
        self._work_per_second = asked.work / max(time.monotonic() - start, 1e-3)
        return reply

    def in_pieces(self, evaluate: Evaluate, name: str, x: EncryptedTensor) -> EncryptedTensor:
        """`evaluate` on as many of the samples at a time as the server will take."""
        layer = self.manifest.layer(name)
        shape = layer.output_shape(require_encrypted(x, "a server").shape)
        leading = x.ndim - layer.geometry.sample_dims
        sample, count = tuple(x.shape[leading:]), math.prod(x.shape[:leading])
        replies: list[EncryptedTensor] = []
        done = 0
        while not replies or done < count:
            limits = self._limits
            try:
                step = self._step(layer, sample, count - done, x._scheme.key_bits, limits)
                piece = x if step == count else _samples(x, sample, done, step)
                replies.append(evaluate(name, piece))
                done += step
            except Refused as refusal:
                if refusal.status != 413:
                    raise
                self._limits = self._get_limits()  # it may have been restarted with others
                if self._limits == limits:
                    raise
        if len(replies) == 1:
            return replies[0]
        joined: EncryptedTensor = torch.cat(replies).reshape(shape)  # type: ignore[arg-type, assignment]
        return joined

    def _step(
        self, layer: LayerFacts, sample: tuple[int, ...], left: int, key_bits: int, limits: Limits
    ) -> int:
        """How many samples fit the limits and, at the server's last pace, the time-out."""
        affordable = max(_FIRST_WORK, self._work_per_second * self._transport.timeout / 4)

        def asked(count: int) -> Cost:
            return cost(layer, (count, *sample), key_bits)

        def too_many(count: int) -> bool:
            return bool(limits.excess(wanted := asked(count))) or wanted.work > affordable

        if not too_many(left):
            return left
        if excess := limits.excess(asked(1)):
            raise Refused(
                f"one sample of shape {sample} for layer '{inert(layer.name)}' asks {self.url} for "
                f"{excess}. Use smaller inputs, or raise that limit on the server.",
                status=413,
            )
        return max(bisect.bisect_left(range(1, left), True, key=too_many), 1)

    def _evaluate(self, name: str, x: EncryptedTensor) -> EncryptedTensor:
        reply = self._post(name, x.to_bytes(), tuple(x.shape), x._scheme.key_bits)
        with self._checking(f"reply for layer '{inert(name)}'"):
            y = EncryptedTensor.from_bytes(reply)
            _check_reply(y, x, self.manifest.layers[name])
        return y

    def _get_limits(self) -> Limits:
        data = self._transport.request(protocol.LIMITS, most=FRAME_BYTES)
        try:
            return Limits.from_json(json.loads(data))
        except (ValueError, RecursionError) as error:
            raise BadReply(f"the limits from {self.url} cannot be read: {error}") from None

    @contextlib.contextmanager
    def _checking(self, what: str) -> Iterator[None]:
        """Say where bad data came from."""
        try:
            yield
        except LimitError:
            raise
        except FormatError as error:
            raise BadReply(f"the {what} from {self.url} is refused: {error}") from None


def _check_reply(reply: EncryptedTensor, request: EncryptedTensor, layer: LayerFacts) -> None:
    if reply.public_key != request.public_key:
        raise FormatError("it is under another key than the request.")
    if reply.shape != (shape := layer.output_shape(request.shape)):
        raise FormatError(f"it has shape {tuple(reply.shape)}, where the manifest gives {shape}.")
    if reply.bound > (most := layer.reply_bound(request.bound)):
        raise FormatError(f"its bound is over the {most} that the manifest allows.")
    if reply.dtype != request.dtype or reply._scale.ndim or reply.scale != request.scale:
        raise FormatError("it has another scale than the request.")


def _samples(
    x: EncryptedTensor, sample: tuple[int, ...], start: int, count: int
) -> EncryptedTensor:
    """Some of `x`. Indexing would count as computing, which is re-randomised on the way out."""
    size = math.prod(sample)
    cipher = x._cipher[start * size : (start + count) * size]
    return EncryptedTensor(
        x.public_key, cipher, (count, *sample), x._scale, x.bound, x.dtype, fresh=x._fresh
    )
