"""`Client`: the key holder's side of a bundle that was made from ONNX, on numpy alone."""

from typing import Any

from ..._bundle.manifest import Manifest
from ..._client.product import Compactness, Transport
from ..._client.source import Build, open_bundle
from ..._io.atomic import StrPath
from ..._pickles import pickled
from ..._tensor.keys import BaseSecretKey
from .graph import Graph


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
        verify: bool = False,
    ) -> None:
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
            verify=verify,
        )
        self.inputs, self.outputs = self._graph.inputs, self._graph.outputs
        self.classes = dict(self._graph.legend.classes)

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
