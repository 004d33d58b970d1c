"""`Evaluator`: the server half at work. It holds the weights, and never a secret key."""

import dataclasses
import functools
import weakref
from typing import TypeVar

import numpy as np

from .._elgamal.compact import CompactTensor, image_of, is_image_request
from .._elgamal.points import Curve
from .._io.files import StrPath
from .._io.terminal import Progress
from .._pickles import pickled
from .._plan.geometry import ConvGeometry, Geometry, LinearGeometry
from .._plan.kernel import Kernel
from .._tensor.products import apply_kernel
from .._tensor.tensor import EncryptedTensor, require_encrypted
from .folder import read_kernels, read_manifest
from .upgrade import upgraded

_KEPT_BLOCKS = 64
_Request = TypeVar("_Request", EncryptedTensor, CompactTensor)
_images: weakref.WeakKeyDictionary[Kernel, dict[Curve, CompactTensor]] = weakref.WeakKeyDictionary()


@pickled
class Evaluator:
    """A bundle's server half, as a function from a layer's name and a ciphertext to a ciphertext.

    It reads `manifest.json` and `server.safetensors` only. It keeps nothing of any client, so any
    number of threads and clients may share one.
    """

    def __init__(self, path: StrPath) -> None:
        stored = read_manifest(path)
        self._kernels = read_kernels(path, stored)
        self._manifest = upgraded(path, stored, self._kernels)
        self._blocks: dict[tuple[str, range], Kernel] = {}

    def __call__(self, name: str, enc: _Request, *, progress: Progress | None = None) -> _Request:
        """The layer's integer weights applied to `enc`. The client adds the scales and the bias."""
        self._check(name, enc)
        kernel = self._kernels[name]
        if isinstance(enc, CompactTensor) and is_image_request(kernel.geometry, enc):
            return _image(enc._curve, kernel)
        return _applied(kernel.for_request(enc.shape), enc, progress)

    def _check(self, name: str, enc: EncryptedTensor | CompactTensor) -> None:
        layer = self._manifest.layer(name)
        if isinstance(enc, CompactTensor):
            self._manifest.check_scheme(enc._curve.scheme)
        else:
            require_encrypted(enc, "an evaluator")
            self._manifest.check_scheme(enc._scheme.name)
        layer.output_shape(enc.shape)

    def _block(self, name: str, rows: range, enc: _Request) -> _Request:
        """The output features in `rows` alone, which is one of the layer's `row_blocks`."""
        self._check(name, enc)
        whole = self._kernels[name]
        if rows == range(whole.geometry.output_features):
            return _applied(whole, enc)
        geometry, inputs = _part(whole.geometry, rows)
        if (kernel := self._blocks.get((name, rows))) is None:
            weights = whole.geometry.by_output(whole.weights)[rows.start : rows.stop]
            kernel = Kernel(geometry, geometry.from_output(weights), whole.matrix.method)
            if len(self._blocks) >= _KEPT_BLOCKS * len(self._kernels):
                self._blocks.clear()
            self._blocks[name, rows] = kernel
        if inputs is not None:
            channels = np.arange(inputs.start, inputs.stop)
            positions = np.arange(enc.numel()).reshape(enc.shape)
            enc = enc._picked(positions.take(channels, -geometry.sample_dims))
        return _applied(kernel, enc)

    def __repr__(self) -> str:
        return f"Evaluator(layers={len(self._kernels)}, digest={self._manifest.digest!r})"


def _image(curve: Curve, kernel: Kernel) -> CompactTensor:
    """Every client asks for the same one, so it is worked out once."""
    known = _images.setdefault(kernel, {})
    if curve not in known:
        known[curve] = image_of(curve, kernel)
    return known[curve]


def _applied(kernel: Kernel, enc: _Request, progress: Progress | None = None) -> _Request:
    if isinstance(enc, CompactTensor):
        return enc._through(kernel, progress)
    return apply_kernel(kernel, enc, progress)


def _part(geometry: Geometry, rows: range) -> tuple[Geometry, slice | None]:
    """The geometry of a block of output features, and the input channels if it reads only some."""
    features = geometry.output_features
    groups = geometry.groups
    unit = features // groups if groups > 1 else 1
    if rows.step != 1 or not 0 <= rows.start < rows.stop <= features:
        raise ValueError(f"{rows} is not a block of the layer's {features} output features")
    if rows.start % unit or rows.stop % unit:
        raise ValueError(f"{rows} splits one of the layer's groups of {unit} output features")
    if not isinstance(geometry, ConvGeometry):
        return LinearGeometry(geometry.weight_shape[1], len(rows)), None
    block = functools.partial(dataclasses.replace, geometry, out_channels=len(rows))
    if groups == 1:
        return block(), None
    first, last, width = rows.start // unit, rows.stop // unit, geometry.in_channels // groups
    inputs = slice(first * width, last * width)
    return block(in_channels=(last - first) * width, groups=last - first), inputs
