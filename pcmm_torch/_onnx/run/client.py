"""`Client`, and its `Graph`: a client half with its layers in place, run on numpy alone."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any, Self

from ..._bundle.manifest import Manifest
from ..._client.cache import Caching
from ..._client.forward import forward_pass, hides_path
from ..._client.layers import Layer
from ..._client.links import Link
from ..._client.opening import Build, open_bundle
from ..._client.product import Compactness, Transport, Verify
from ..._errors import AccuracyError
from ..._io.files import StrPath
from ..._pickles import pickled
from ..._plan.geometry import Geometry
from ..._plan.scheme import DEFAULT_CURVE
from ..._tensor.keys import BaseSecretKey
from ..graphs import named
from .calls import Step
from .client_half import ClientHalf, Metadata
from .paths import find_leak
from .ports import Port, columns_of, frame_inputs, is_frame


@pickled
class Graph:
    """`plain` gives the kind of each part that keeps its weights at the client.

    If it has calls, it runs once `with_layers` has given it layers of these `geometries`.
    """

    def __init__(
        self, client_half: bytes, plain: Mapping[str, str], geometries: Mapping[str, Geometry]
    ) -> None:
        self._open(client_half, ClientHalf.parse(client_half), plain, geometries)

    @classmethod
    def of(cls, manifest: Manifest, client_half: bytes, link: Link) -> Self:
        half, graph = ClientHalf.parse(client_half), cls.__new__(cls)
        layers = Layer.all_of(manifest, half.layer_arrays(manifest.layers), link)
        graph._open(
            client_half, half, manifest.plain, {each.name: each.geometry for each in layers}
        )
        return graph.with_layers(layers)

    def _open(
        self,
        data: bytes,
        half: ClientHalf,
        plain: Mapping[str, str],
        geometries: Mapping[str, Geometry],
    ) -> None:
        self.client_half, self.plain = data, dict(plain)
        self.layers: list[Layer] = []
        self.inputs, self.outputs = half.ports()
        self.metadata = Metadata.of(half.model)
        self.columns = columns_of(half.model, self.inputs, self.metadata.features)
        self._calls = half.calls(geometries)
        self._stages = half.stages(self._calls)
        self._leak = find_leak(half.model.graph, self._calls, self._stages.levels)
        self._products: dict[str, Step] = {}

    def with_layers(self, layers: Sequence[Layer]) -> Self:
        """A graph that shares this one's sessions."""
        graph, by_name = object.__new__(type(self)), {layer.name: layer for layer in layers}
        products = {call.output: call.bind(by_name) for call in self._calls}
        vars(graph).update(vars(self), layers=list(layers), _products=products)
        return graph

    def check_path(self) -> None:
        """Refuse a graph whose requests would show a server something of the input's values."""
        if self._leak is not None:
            raise self._leak.refusal()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and is_frame(args[0]):
            args = frame_inputs(args[0], self.inputs, self.columns)
        names = [port.name for port in self.inputs]
        given = dict(zip(names, args, strict=False)) | kwargs
        if len(args) + len(kwargs) != len(names) or given.keys() != set(names):
            by_name = f" and {', '.join(map(named, kwargs))} by name" if kwargs else ""
            raise TypeError(
                f"the model takes the inputs {', '.join(map(named, names))}, each once, but was "
                f"given {len(args)} in order{by_name}."
            )
        feeds = {port.name: port.feed(given[port.name]) for port in self.inputs}
        outputs = None
        try:
            with forward_pass(len(self.layers), must_end=True):
                results = tuple(map(copy.copy, self._run(feeds)))
                outputs = results[0] if len(results) == 1 else results
        except AccuracyError as error:
            error.outputs = outputs
            raise
        return outputs

    def _run(self, feeds: dict[str, Any]) -> Sequence[Any]:
        run = functools.partial(self._stages.run, products=self._products)
        quota = self.layers[0].link.quota if self.layers else None
        if quota is not None and self._leak is None:  # or else blanks might take another path
            quota.foresee(feeds, run)
        return run(feeds)

    def describe(self) -> str:
        def listed(ports: tuple[Port, ...]) -> str:
            shapes = ("" if port.shape is None else f" {port.shape_text()}" for port in ports)
            return ", ".join(named(p.name) + shape for p, shape in zip(ports, shapes, strict=True))

        layers = len(self.layers)
        return f"{listed(self.inputs)} -> {listed(self.outputs)}, encrypted layers: {layers}"

    def __reduce__(self) -> tuple[Any, ...]:
        """Sessions cannot be copied, so a copy opens its own."""
        return self.reopened, (self.client_half, self.plain, self.layers)

    @classmethod
    def reopened(
        cls, client_half: bytes, plain: Mapping[str, str], layers: Sequence[Layer]
    ) -> Self:
        geometries = {layer.name: layer.geometry for layer in layers}
        return cls(client_half, plain, geometries).with_layers(layers)


@pickled
class Client:
    """`load` without torch, for a bundle that was made from ONNX. It takes the same options.

    Call it with the model's inputs, in order or by name, or with a pandas or polars frame. It
    returns a numpy array, or a tuple of several.

    Attributes:
        inputs, outputs: The name, shape and dtype of each.
        classes: For each output that scores classes, their names in order.
    """

    def __init__(
        self,
        source: StrPath,
        *,
        key: BaseSecretKey | None = None,
        simulate: bool = False,
        evaluator: Transport | None = None,
        token: str | None = None,
        digest: str | None = None,
        ca_file: StrPath | None = None,
        timeout: float = 60,
        compact: Compactness = "auto",
        curve: str = DEFAULT_CURVE,
        verify: Verify = "auto",
        cache: Caching = True,
        insecure: bool = False,
        reveal_path: bool = False,
    ) -> None:
        hides = hides_path(reveal_path, simulate=simulate)
        self._graph = open_bundle(
            source,
            _builder,
            key=key,
            simulate=simulate,
            evaluator=evaluator,
            token=token,
            digest=digest,
            ca_file=ca_file,
            timeout=timeout,
            compact=compact,
            curve=curve,
            verify=verify,
            cache=cache,
            insecure=insecure,
        )
        if hides:
            self._graph.check_path()
        self.inputs, self.outputs = self._graph.inputs, self._graph.outputs
        self.classes = dict(self._graph.metadata.classes)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._graph(*args, **kwargs)

    def __repr__(self) -> str:
        return f"Client({self._graph.describe()})"


def _builder(manifest: Manifest) -> Build[Graph]:
    if manifest.source != "onnx":
        raise ValueError(
            "this bundle was made from PyTorch and holds no code, so it runs only with "
            "pcmm_torch.load(source, model=...). Export from ONNX to run it without torch."
        )
    return Graph.of
