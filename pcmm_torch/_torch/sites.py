"""Finds the weights in a model that can be encrypted, and how each is cut into layers."""

import dataclasses
import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeGuard

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._client.layers import Layer
from .._errors import UnsupportedError
from .._io.record import Record
from .._io.terminal import escape
from .._pickles import pickled
from .._plan.geometry import ConvGeometry, Geometry, LinearGeometry, Shape, geometry_from_json
from .._plan.scheme import Indices
from .bytecode import CallGraph, functions_in, hooks_of, names_in, other_methods, own_classes
from .cloning import held

_ROOT_NAME = "model"
_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_WITH_ONE_WEIGHT = (nn.Linear, nn.Bilinear, *_CONVOLUTIONS)
_PROJECTIONS = ("q_proj", "k_proj", "v_proj")


class Spot(NamedTuple):
    """Where weights lie, if each group of each layer is seen as a matrix of outputs by inputs."""

    layer: Indices
    group: Indices
    row: Indices
    column: Indices


@pickled
@dataclasses.dataclass(frozen=True)
class Form:
    """The tensor is reshaped to `shape`, permuted by `order`, and cut into layers of `geometry`."""

    shape: Shape
    order: Shape
    geometry: Geometry

    @classmethod
    def in_order(cls, shape: Shape, geometry: Geometry) -> Self:
        return cls(shape, tuple(range(len(shape))), geometry)

    @classmethod
    def usual(cls, geometry: Geometry, count: int, flipped: bool) -> Self:
        """That of `count` layers' weights one below another, or of their transpose if `flipped`."""
        outputs, *inputs = geometry.weight_shape
        if flipped:
            return cls((*inputs, outputs * count), (1, 0), geometry)
        return cls.in_order((outputs * count, *inputs), geometry)

    @property
    def count(self) -> int:
        return math.prod(self.shape) // math.prod(self.geometry.weight_shape)

    @property
    def is_in_order(self) -> bool:
        return self.order == tuple(sorted(self.order))

    @property
    def _permuted(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.order)

    def blocks(self, weight: Tensor) -> Tensor:
        """Each layer's weights, along the first axis."""
        permuted = weight.reshape(self.shape).permute(self.order)
        return permuted.reshape(self.count, *self.geometry.weight_shape)

    def joined(self, blocks: Tensor) -> Tensor:
        """The inverse of `blocks`, in the form's own `shape`."""
        return blocks.reshape(self._permuted).permute(np.argsort(self.order).tolist())

    def locate(self, positions: Indices) -> Spot:
        """The spots of the weights at these positions of the flat tensor."""
        outputs, *inputs = self.geometry.weight_shape
        if not self.is_in_order:
            digits = np.unravel_index(positions, self.shape)
            positions = np.ravel_multi_index([digits[a] for a in self.order], self._permuted)
        groups = self.geometry.groups
        sizes = self.count, groups, outputs // groups, math.prod(inputs)
        return Spot(*np.unravel_index(positions, sizes))

    def to_json(self) -> dict[str, Any]:
        return {"shape": self.shape, "order": self.order, "geometry": self.geometry.to_json()}

    @classmethod
    def parse(cls, record: Record) -> Self:
        shape, order = (tuple(record.list_of(name, int)) for name in ("shape", "order"))
        form = cls(shape, order, geometry_from_json(record.get("geometry", dict)))
        if min(shape, default=0) < 1 or math.prod(shape) % math.prod(form.geometry.weight_shape):
            raise record.error("shape", "does not hold a whole number of its layers")
        if sorted(order) != list(range(len(shape))):
            raise record.error("order", "is not a permutation of the axes")
        return form


@pickled
@dataclasses.dataclass(frozen=True, eq=False)
class SealedTensor:
    """One tensor of a model, as the layers of each form in which the model multiplies by it."""

    name: str
    shape: Shape
    layers: Mapping[Form, tuple[Layer, ...]]
    is_bare: bool = False
    """Otherwise its first form follows from the class of its module."""

    def numel(self) -> int:
        return math.prod(self.shape)


def joined(*parts: str) -> str:
    return ".".join(filter(None, parts))


def _is_hugging_face_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is stored transposed. Told by name, with no import."""
    return any(
        kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
        for kind in type(module).__mro__
    )


@dataclasses.dataclass(frozen=True)
class Site:
    """One tensor of weights. Most hold one layer, but attention's and experts' hold several."""

    paths: tuple[str, ...]
    """Every name under which the model holds the module."""
    attribute: str
    layers: tuple[tuple[str, ...], ...]
    """For each layer, the name that the evaluator knows, then its other names."""
    names: tuple[str, ...]
    """The same for the site as a whole."""
    usual: int = 0
    """How many layers the module's class makes of the weight: 0 for a bare parameter."""
    flipped: bool = False
    optional: bool = True
    """Whether it stays plain, and is not refused, where it cannot be encrypted."""
    others: tuple[Form, ...] = ()
    """The forms of the remaining layers."""
    second_names: tuple[str, ...] = ()
    """Where else the model holds the tensor, with no code that reads it there."""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def tensor_name(self) -> str:
        return joined(self.paths[0], self.attribute)

    def module(self, model: nn.Module) -> nn.Module:
        return model.get_submodule(self.paths[0])

    def weight(self, model: nn.Module) -> Tensor:
        """The stored weight. Parametrisations must have been fixed already."""
        module = self.module(model)
        weight = module._parameters.get(self.attribute, module._buffers.get(self.attribute))
        if weight is None and not module._forward_pre_hooks:  # a hook might overwrite it
            weight = vars(module).get(self.attribute)
        if weight is None:
            raise self._unsupported("is computed anew for each call")
        if nn.parameter.is_lazy(weight):
            raise ValueError(
                f"layer '{escape(self.name)}' is lazy and has no weight yet. Run the model once, "
                "then convert it."
            )
        if type(weight) not in (Tensor, nn.Parameter):
            raise self._unsupported(f"is a {type(weight).__name__}, not an ordinary tensor")
        if not weight.is_floating_point() or weight.layout != torch.strided:
            raise self._unsupported(f"is {weight.dtype} in {weight.layout}, not dense and real")
        return weight

    def geometry(self, model: nn.Module) -> Geometry:
        """The geometry of each of the usual layers."""
        module, shape = self.module(model), tuple(self.weight(model).shape)
        if isinstance(module, _CONVOLUTIONS):
            geometry = ConvGeometry.of(module)
            if geometry.padding_mode != "zeros":  # the module pads, then convolves with no padding
                none = ((0, 0),) * len(geometry.padding)
                geometry = dataclasses.replace(geometry, padding=none, padding_mode="zeros")
            if tuple(geometry.weight_shape) == shape:
                return geometry
        elif len(shape) == (3 if isinstance(module, nn.Bilinear) else 2) and all(shape):
            *outputs, inputs = shape[::-1] if self.flipped else shape
            return LinearGeometry(inputs, math.prod(outputs) // self.usual)
        raise self._unsupported(f"has the shape {shape}, which does not fit the layer")

    def forms(self, model: nn.Module) -> list[Form]:
        """In the order of `layers`."""
        usual = [Form.usual(self.geometry(model), self.usual, self.flipped)] if self.usual else []
        return [*usual, *self.others]

    def check_no_copy(self, model: nn.Module) -> None:
        """Refuse a subclass that keeps a copy of its weight, and so may multiply in the clear."""
        module, weight = self.module(model), self.weight(model)
        if self.optional or type(module).forward.__module__.startswith("torch.nn.modules."):
            return
        forms = (weight, weight.transpose(0, 1))
        for name, value in (vars(module) | module._buffers | module._parameters).items():
            if name != self.attribute and isinstance(value, Tensor) and value.is_floating_point():
                alike = (form.to(value) for form in forms if form.shape == value.shape)
                if any(form.any() and torch.equal(form, value) for form in alike):
                    raise self._unsupported(f"has a plain copy in `{escape(name)}`")

    def _unsupported(self, reason: str) -> UnsupportedError:
        return UnsupportedError(
            f"the weight of layer '{escape(self.name)}' {reason}, so it cannot be encrypted. "
            "Name the layer in exclude=, or leave it out of only=, to keep it plain."
        )


def _weights(module: nn.Module) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each weight's attribute, with the suffixes of its layers' names."""
    if isinstance(module, nn.MultiheadAttention):
        # Three layers and not one, because attention to a memory gives them different inputs.
        if module._qkv_same_embed_dim:
            yield "in_proj_weight", _PROJECTIONS
        else:
            yield from ((f"{projection}_weight", (projection,)) for projection in _PROJECTIONS)
    elif isinstance(module, _WITH_ONE_WEIGHT) or _is_hugging_face_conv1d(module):
        yield "weight", ("",)
    elif isinstance(module, nn.RNNCellBase):
        yield from ((name, (name,)) for name in ("weight_ih", "weight_hh"))
    elif isinstance(module, nn.RNNBase):
        names = (name for direction in module._all_weights for name in direction)
        yield from ((name, (name,)) for name in names if name.startswith("weight"))


def is_ordinary(tensor: Tensor | None) -> TypeGuard[Tensor]:
    if tensor is None or type(tensor) not in (Tensor, nn.Parameter) or not tensor.numel():
        return False
    return tensor.is_floating_point() and tensor.layout == torch.strided


def _is_stored(module: nn.Module, attribute: str) -> bool:
    """Whether the weight is a parameter, or is derived from some in one of torch's own ways."""
    held = (module._parameters.get(attribute + suffix) for suffix in ("", "_orig", "_v"))
    return any(map(is_ordinary, held)) or parametrize.is_parametrized(module, attribute)


def _modules(model: nn.Module) -> Iterator[tuple[tuple[str, ...], nn.Module]]:
    """Each module, with every name under which the model holds it."""
    paths_of: dict[int, list[str]] = defaultdict(list)
    for path, module in model.named_modules(remove_duplicate=False):
        if "parametrizations" not in path.split("."):  # these compute weights, not activations
            paths_of[id(module)].append(path)
    return ((tuple(paths), model.get_submodule(paths[0])) for paths in paths_of.values())


def _names(paths: Sequence[str], suffix: str, taken: set[str]) -> tuple[str, ...]:
    name, *others = (joined(path, suffix) or _ROOT_NAME for path in paths)
    while name in taken:
        name += "_"
    taken.add(name)
    return name, *others


def find_sites(model: nn.Module) -> list[Site]:
    """The weights of torch's own kinds of layer, in the order of the model's modules."""
    sites = []
    taken: set[str] = set()
    for paths, module in _modules(model):
        optional = isinstance(module, nn.RNNBase | nn.RNNCellBase | nn.Bilinear)
        for attribute, suffixes in _weights(module):
            if not optional or _is_stored(module, attribute):
                layers = tuple(_names(paths, suffix, taken) for suffix in suffixes)
                flipped = _is_hugging_face_conv1d(module)
                sites.append(
                    Site(paths, attribute, layers, layers[0], len(layers), flipped, optional)
                )
    return sites


def bare_sites(model: nn.Module, sites: Sequence[Site], buffers: Iterable[str] = ()) -> list[Site]:
    """A site with no layers for each parameter that is not in `sites`, and for these `buffers`."""
    known = {(site.paths[0], site.attribute) for site in sites}
    taken, buffers = {names[0] for site in sites for names in site.layers}, set(buffers)
    bare = []
    for paths, module in _modules(model):
        named = {n: t for n, t in module._buffers.items() if joined(paths[0], n) in buffers}
        for attribute, tensor in (dict(module._parameters.items()) | named).items():
            if (paths[0], attribute) not in known and is_ordinary(tensor):
                # A module's `weight` goes by the module's name, as that of a linear layer does.
                names = _names(paths, "" if attribute == "weight" else attribute, taken)
                full = (joined(path, attribute) for path in paths)
                bare.append(Site(paths, attribute, (), tuple(dict.fromkeys((*names, *full)))))
    return bare


def with_forms(site: Site, forms: Sequence[Form]) -> Site:
    """`site` with the layers of these forms too."""
    layers = list(site.layers)
    for index, form in enumerate(forms, start=1 if site.usual else 0):
        if index == 0:
            label = ""
        elif index == 1 and form.order == (1, 0):
            label = "T"
        else:
            label = f"form{index}"
        for block in range(form.count):
            suffix = joined(label, str(block) if form.count > 1 else "")
            layers.append(tuple(joined(name, suffix) for name in site.names))
    return dataclasses.replace(site, layers=tuple(layers), others=tuple(forms))


def with_second_names(
    model: nn.Module, sites: Sequence[Site], code: CallGraph, used: Iterable[Site]
) -> list[Site]:
    """`used` are the tensors that were seen in use, which the code need not spell by name."""

    @functools.cache
    def named_anywhere() -> set[str]:
        kinds = {type(module) for module in model.modules()}
        methods = (function for kind in kinds for _, function in other_methods(kind))
        forwards = (module.forward for module in model.modules())
        return code.names([*methods, *forwards, *hooks_of(model)])

    tensors = {
        joined(path, attribute): (module, attribute, tensor)
        for path, module in model.named_modules()
        for attribute, tensor in held(module)
        if is_ordinary(tensor)
    }
    first_names = (site.tensor_name for site in sites if site.tensor_name in tensors)
    by_memory = {_memory(tensors.pop(name)[2]): name for name in first_names}
    for site in used:
        tensors.pop(site.tensor_name, None)
    second_names = defaultdict(list)
    for name, (module, attribute, tensor) in tensors.items():
        first_name = by_memory.get(_memory(tensor))
        if first_name and not _may_read(module, attribute) and attribute not in named_anywhere():
            second_names[first_name].append(name)
    return [
        dataclasses.replace(site, second_names=tuple(second_names[site.tensor_name]))
        for site in sites
    ]


def _memory(tensor: Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _may_read(module: nn.Module, attribute: str) -> bool:
    """Whether torch's own code, which a `CallGraph` leaves out, may read a module's tensor."""
    if isinstance(module, nn.ParameterList | nn.ParameterDict | torch.jit.ScriptModule):
        return True
    bases = (base for base in own_classes(type(module)) if base.__module__.startswith("torch."))
    methods = (method for base in bases for method in vars(base).values())
    return any(attribute in names_in(each) for method in methods for each in functions_in(method))
