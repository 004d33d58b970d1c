"""A converted model to its client half, which is every tensor but the sealed ones, and back."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._bundle.manifest import Manifest
from .._bundle.torch_half import TorchHalf, write_torch_half
from .._client.layers import Layer
from .._client.links import Link
from .._errors import UnsupportedError
from .._io.container import DTYPE_NAMES, Arrays, Container, RawArray
from .._io.plain import to_numpy, torch_memory
from .._io.record import Record
from .._io.terminal import escape
from .._model.client_weights import count_by_module, find_exposed
from .._model.draft import TIED, RoundedModel
from .architecture import architecture, conform, has_fixed_shape
from .cloning import loose_tensors, replacing_tensors
from .conversion import convert
from .draft import tied_sites
from .onnx_module import OnnxModule
from .quantized import swapped_layers
from .sealed import SealedWeight
from .sites import Form, Site, bare_sites, find_sites, is_ordinary, joined, with_forms
from .surgery import (
    client_layers,
    float_model,
    install,
    plain_parts,
    plain_tensors,
    prepare,
    sealed_weights,
    second_names,
    uncompiled,
)

_CODES = {getattr(torch, name): code for code, name in DTYPE_NAMES.items()}
_DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
}


def rounded_module(private: nn.Module) -> RoundedModel:
    """Any model that has encrypted layers, some of which may be an ONNX graph's."""
    graphs = []
    for module in private.modules():
        if isinstance(module, OnnxModule):
            from .._onnx.export.draft import rounded_graph

            graphs.append(rounded_graph(module.graph))
    if isinstance(private, OnnxModule):
        return graphs[0]
    attributes = dict(_tensor_attributes(private))
    tensors = plain_tensors(private) | attributes
    first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
    stored = {name: tensor for name, tensor in tensors.items() if first_names[id(tensor)] == name}
    aliases = {name: first_names[id(t)] for name, t in tensors.items() if name not in stored}

    plain = plain_parts(private)
    for name in attributes:
        if name in stored and name.rpartition(".")[0] not in plain:
            plain[name] = "Tensor"
    sites = find_sites(private)
    for site in tied_sites(private, sites, sites):
        plain |= dict.fromkeys(plain.keys() & {site.paths[0]}, TIED)
    held = count_by_module((name, _dtype_name(t), t.shape) for name, t in stored.items())
    floats = ((name, t) for name, t in stored.items() if _is_dense(t) and t.is_floating_point())
    sources = (weight.source for weight in sealed_weights(private).values())
    exposed = find_exposed(
        (layers for source in sources for layers in source.layers.values()),
        ((name, to_numpy(tensor, name)) for name, tensor in floats),
    )
    for graph in graphs:
        held |= graph.held or {}
        exposed |= graph.exposed
    return RoundedModel(
        "pytorch",
        client_layers(private),
        plain,
        None if any(map(_is_packed, private.modules())) else held,
        exposed,
        functools.partial(_write, private, stored, aliases),
    )


def _write(
    private: nn.Module,
    stored: Mapping[str, Tensor],
    aliases: Mapping[str, str],
    path: Path,
    layers: Mapping[str, Arrays],
) -> None:
    weights = sealed_weights(private).values()
    description = {
        "modules": architecture(private),
        "aliases": aliases,
        "dtypes": {weight.source.name: _dtype_name(weight) for weight in weights},
    }
    optional = {
        "forms": _other_forms(private),
        "second_names": second_names(private),
        "loose": _loose_digest(private),
    }
    description |= {name: value for name, value in optional.items() if value}
    arrays = {name: _raw(name, tensor) for name, tensor in stored.items()}
    write_torch_half(description, arrays, path, layers)


def _dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _is_dense(tensor: Tensor) -> bool:
    return not tensor.is_meta and not tensor.is_quantized and tensor.layout == torch.strided


def _is_packed(module: nn.Module) -> bool:
    return any(isinstance(value, torch.ScriptObject) for value in vars(module).values())


def _other_forms(model: nn.Module) -> list[dict[str, Any]]:
    """The forms that do not follow from a module's class. A skeleton's code is not run for them."""
    records = []
    for path, weight in sealed_weights(model).items():
        source = weight.source
        if forms := [form.to_json() for form in source.layers][not source.is_bare :]:
            records.append({"tensor": path, "name": source.name, "forms": forms})
    return records


def _sites_in(skeleton: nn.Module, records: Sequence[Record], most: int) -> list[Site]:
    """The inverse of `_other_forms`. No form has more than `most` layers."""
    usual = find_sites(skeleton)
    sites = {joined(site.paths[0], site.attribute): site for site in usual}
    tensors = [record.get("tensor", str) for record in records]
    bare = {joined(s.paths[0], s.attribute): s for s in bare_sites(skeleton, usual, tensors)}
    for tensor, record in zip(tensors, records, strict=True):
        forms = [Form.parse(each) for each in record.records("forms")]
        if not forms or sum(form.count for form in forms) > most:
            raise record.error("forms", "does not fit the manifest's layers")
        if site := sites.get(tensor) or bare.get(tensor):  # the architecture says if it is missing
            named = dataclasses.replace(site, names=(record.get("name", str),))
            sites[tensor] = with_forms(named, forms)
    return list(sites.values())


def _loose_digest(model: nn.Module) -> str:
    """That of the parameters that are not registered, such as those of layers in a plain list."""
    loose = (t for t, _ in loose_tensors(model) if type(t) is nn.Parameter and is_ordinary(t))
    digests = sorted(
        hashlib.sha256(b"" if t.is_meta else _raw("a parameter", t).data).digest() for t in loose
    )
    return hashlib.sha256(b"".join(digests)).hexdigest() if digests else ""


def _raw(name: str, tensor: Tensor) -> RawArray:
    if tensor.dtype not in _CODES:
        raise UnsupportedError(f"{name!r} has dtype {tensor.dtype}, which safetensors cannot hold")
    flat = tensor.detach().cpu().reshape(-1)
    if flat.stride() != (1,):
        flat = flat.clone(memory_format=torch.contiguous_format)
    return RawArray(_CODES[tensor.dtype], tuple(tensor.shape), flat.view(torch.uint8).numpy().data)


def _tensor(raw: RawArray) -> Tensor:
    dtype = getattr(torch, DTYPE_NAMES[raw.code])
    with torch_memory():
        tensor = torch.empty(math.prod(raw.shape), dtype=dtype, device="cpu")
    tensor.view(torch.uint8).numpy()[:] = np.frombuffer(raw.data, np.uint8)
    return tensor.reshape(raw.shape)


def _tensor_attributes(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Tensors that a module holds without registering them. A skeleton's would differ too."""
    for path, module in model.named_modules():
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and not isinstance(value, SealedWeight):
                yield joined(path, name), value


def exportable(model: nn.Module) -> nn.Module:
    """`model`, with any layers that were swapped by hand converted, if a bundle can hold it."""
    model = uncompiled(model)
    if not client_layers(model) and (swapped := swapped_layers(model)):
        model = convert(model, only=lambda path, _: path in swapped, simulate=True)
    if not client_layers(model):
        raise ValueError(
            f"this {type(model).__name__} has no encrypted layer. Export the result of "
            "pcmm_torch.convert(model)."
        )
    if isinstance(model, OnnxModule):
        if model.graph.layers[0].residual is None:
            raise UnsupportedError(
                "this module was loaded from an ONNX bundle. Copy that bundle's folder, or export "
                "the ONNX file again."
            )
        return model
    for path, module in model.named_modules():
        if isinstance(module, OnnxModule):
            raise UnsupportedError(
                "this module holds a model that was made from ONNX, and a bundle has one or the "
                "other. Export that model by itself."
            )
        if _is_packed(module) or type(module).get_extra_state is not nn.Module.get_extra_state:
            raise UnsupportedError(
                f"the {type(module).__name__} at '{escape(path)}' has state that is not a tensor, "
                "which a bundle cannot hold. Keep that state in buffers."
            )
    for name, tensor in (plain_tensors(model) | dict(_tensor_attributes(model))).items():
        if not _is_dense(tensor):
            raise UnsupportedError(
                f"the tensor '{escape(name)}' is sparse, quantized or on the meta device, and a "
                "bundle holds ordinary tensors only. Replace it by a dense one with its values."
            )
    return model


def _conforming_copy(
    skeleton: nn.Module, manifest: Manifest, description: Record
) -> tuple[nn.Module, list[Site]]:
    """A copy of `skeleton`, unless it is of another architecture, and its sites to seal."""
    skeleton, fields = float_model(skeleton), description.fields
    forms = description.records("forms") if "forms" in fields else []
    first_names = description.map_of("second_names", str) if "second_names" in fields else {}
    sites = []
    for site in _sites_in(skeleton, forms, len(manifest.layers)):
        if all(names[0] in manifest.layers for names in site.layers):
            others = (name for name, first in first_names.items() if first == site.name)
            sites.append(dataclasses.replace(site, second_names=tuple(others)))
    conform(model := prepare(skeleton, sites), description.records("modules"))
    return model, sites


@torch.inference_mode(False)
def tensors_at_hand(
    skeleton: nn.Module, manifest: Manifest, header: bytes
) -> list[tuple[int, memoryview]]:
    """Those of a client half that `skeleton` holds, each after its offset from the header's end."""
    half = TorchHalf(header, manifest.client.size)
    model, _ = _conforming_copy(skeleton, manifest, half.description)
    tensors = plain_tensors(model) | dict(_tensor_attributes(model))

    def own(name: str, code: str) -> RawArray | None:
        tensor, dtype = tensors.get(name), getattr(torch, DTYPE_NAMES[code])
        if tensor is None or nn.parameter.is_lazy(tensor) or not _is_dense(tensor):
            return None
        if tensor.is_floating_point() and dtype.is_floating_point:
            tensor = tensor.detach().to(dtype)
        return _raw(name, tensor) if tensor.dtype == dtype else None

    return list(half.matching(own))


@torch.inference_mode(False)
def restore_module(skeleton: nn.Module, manifest: Manifest, data: bytes, link: Link) -> nn.Module:
    """A copy of `skeleton` with the client half's tensors, and its layers behind `link`."""
    container = TorchHalf(data)
    description = container.description
    layers = Layer.all_of(manifest, container.layer_arrays(manifest.layers), link)
    stored = description.record("dtypes")
    dtypes = {name: _DTYPES[stored.choice(name, _DTYPES)] for name in stored.fields}
    model, sites = _conforming_copy(skeleton, manifest, description)
    install(model, sites, layers, dtypes)
    with replacing_tensors(model):
        _fill(model, container, description.map_of("aliases", str))
    if "loose" in description.fields and _loose_digest(model) != description.get("loose", str):
        raise ValueError(
            "the exported model used parameters that it had not registered, as in a plain list of "
            "layers or a closure, so the bundle lacks them, and those of model= differ. Register "
            "them, with nn.ModuleList for example, and export again."
        )
    return model


def _fill(model: nn.Module, container: Container, aliases: Mapping[str, str]) -> None:
    """Replace every tensor of `model` by the stored one, keeping the ties that were stored."""
    tensors: dict[str, Tensor] = {}
    parameters: dict[str, nn.Parameter] = {}
    for path, module in model.named_modules():
        held = {name: value for name, value in vars(module).items() if isinstance(value, Tensor)}
        for name, old in (held | module._buffers | module._parameters).items():
            full_name = joined(path, name)
            key = aliases.get(full_name, full_name)
            optional = old is None or (name in held and not old.is_meta)
            if isinstance(old, SealedWeight) or (optional and key not in container.names):
                continue
            if key not in container.names:
                raise ValueError(
                    f"model= has a tensor '{escape(full_name)}', which the bundle lacks. Build it "
                    "as the exported model was built."
                )
            if key not in tensors:
                tensors[key] = _tensor(container.raw(key))
            value = tensors[key]
            fixed = old is not None and name not in held and has_fixed_shape(module, name, old)
            if fixed and _form(value) != _form(old):
                raise container.error(key, f"holds {_form(value)}, but the model has {_form(old)}")
            if isinstance(old, nn.Parameter):
                trainable = old.requires_grad and (value.is_floating_point() or value.is_complex())
                value = parameters.setdefault(key, nn.Parameter(value, trainable))
            setattr(module, name, value)


def _form(tensor: Any) -> str:
    """What must agree between a skeleton's tensor and the stored one. Precision need not."""
    kind = "floats" if tensor.is_floating_point() else "integers"
    return f"{'complex numbers' if tensor.is_complex() else kind} of shape {tuple(tensor.shape)}"
