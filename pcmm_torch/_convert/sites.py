"""Finds the weights in a model that can be encrypted, and the layers that each one holds."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .._display.terminal import inert
from .._errors import UnsupportedError
from .._plan.geometry import ConvGeometry, Geometry, LinearGeometry

_ROOT_NAME = "model"
_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_PROJECTIONS = ("q_proj", "k_proj", "v_proj")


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
    """One weight. It holds one layer, or the three input projections of an attention module."""

    paths: tuple[str, ...]
    """Every name under which the model holds the module."""
    attribute: str
    layers: tuple[tuple[str, ...], ...]
    """For each layer, the name that the evaluator knows, then its other names."""
    flipped: bool

    @property
    def name(self) -> str:
        return self.layers[0][0]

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
                f"layer '{inert(self.name)}' is lazy and has no weight yet. Run the model once, "
                "then convert it."
            )
        if type(weight) not in (Tensor, nn.Parameter):
            raise self._unsupported(f"is a {type(weight).__name__}, not an ordinary tensor")
        if not weight.is_floating_point() or weight.layout != torch.strided:
            raise self._unsupported(f"is {weight.dtype} in {weight.layout}, not dense and real")
        return weight

    def geometry(self, model: nn.Module) -> Geometry:
        """The geometry of each of the site's layers."""
        module, shape = self.module(model), tuple(self.weight(model).shape)
        if isinstance(module, _CONVOLUTIONS):
            geometry = ConvGeometry.of(module)
            if geometry.padding_mode != "zeros":  # the module pads, then convolves with no padding
                none = ((0, 0),) * len(geometry.padding)
                geometry = dataclasses.replace(geometry, padding=none, padding_mode="zeros")
            if tuple(geometry.weight_shape) == shape:
                return geometry
        elif len(shape) == 2 and all(shape):
            outputs, inputs = shape[::-1] if self.flipped else shape
            return LinearGeometry(inputs, outputs // len(self.layers))
        raise self._unsupported(f"has the shape {shape}, which does not fit the layer")

    def check_no_copy(self, model: nn.Module) -> None:
        """Refuse a subclass that keeps a copy of its weight, and so may multiply in the clear."""
        module, weight = self.module(model), self.weight(model)
        if type(module).forward.__module__.startswith("torch.nn.modules."):
            return
        forms = (weight, weight.transpose(0, 1))
        for name, value in (vars(module) | module._buffers | module._parameters).items():
            if name != self.attribute and isinstance(value, Tensor) and value.is_floating_point():
                alike = (form.to(value) for form in forms if form.shape == value.shape)
                if any(form.any() and torch.equal(form, value) for form in alike):
                    raise self._unsupported(f"has a plain copy in `{inert(name)}`")

    def _unsupported(self, reason: str) -> UnsupportedError:
        return UnsupportedError(
            f"the weight of layer '{inert(self.name)}' {reason}, so it cannot be encrypted. "
            "Leave the layer out of only= to keep it plain."
        )


def _weights(module: nn.Module) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each weight's attribute, with the suffixes of its layers' names."""
    if isinstance(module, nn.MultiheadAttention):
        # Three layers and not one, because attention to a memory gives them different inputs.
        if module._qkv_same_embed_dim:
            yield "in_proj_weight", _PROJECTIONS
        else:
            yield from ((f"{projection}_weight", (projection,)) for projection in _PROJECTIONS)
    elif isinstance(module, (nn.Linear, *_CONVOLUTIONS)) or _is_hugging_face_conv1d(module):
        yield "weight", ("",)


def find_sites(model: nn.Module) -> list[Site]:
    """Every weight that could be encrypted, in the order of the model's modules."""
    paths_of: dict[int, list[str]] = defaultdict(list)
    for path, module in model.named_modules(remove_duplicate=False):
        if "parametrizations" not in path.split("."):  # these compute weights, not activations
            paths_of[id(module)].append(path)
    sites = []
    taken = set()
    for paths in paths_of.values():
        module = model.get_submodule(paths[0])
        for attribute, suffixes in _weights(module):
            layers = []
            for suffix in suffixes:
                name, *others = (joined(path, suffix) or _ROOT_NAME for path in paths)
                while name in taken:
                    name += "_"
                taken.add(name)
                layers.append((name, *others))
            flipped = _is_hugging_face_conv1d(module)
            sites.append(Site(tuple(paths), attribute, tuple(layers), flipped))
    return sites
