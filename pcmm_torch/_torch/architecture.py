"""What a bundle records of a PyTorch model's architecture, to know a skeleton of another."""

import reprlib
from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import Tensor, nn

from .._io.record import Record
from .._io.terminal import escape
from .sites import joined

# Settings of torch's modules that change nothing in eval mode, or that conversion itself sets.
_IDLE_SETTINGS = {"dropout", "inplace", "momentum", "sparse", "training", "use_nested_tensor"}
_TORCH = ("torch.nn.", "torch.ao.nn.")


def architecture(model: nn.Module) -> list[dict[str, Any]]:
    """For each module: its class, its settings and the shapes of its tensors, as JSON."""
    return [
        {"path": path, "kind": _kind(m), "settings": _settings(m), "shapes": dict(_shapes(m))}
        for path, m in model.named_modules(remove_duplicate=False)
    ]


def _kind(module: nn.Module) -> str:
    """The class of a module with no children. What holds others is known by what it holds."""
    return "" if any(True for _ in module.children()) else type(module).__name__


def _settings(module: nn.Module) -> dict[str, str]:
    """Of torch's own modules only: in other classes an attribute may be a counter or a cache."""
    if not type(module).__module__.startswith(_TORCH) or "Dropout" in type(module).__name__:
        return {}
    public = ((name, value) for name, value in vars(module).items() if not name.startswith("_"))
    texts = {name: _text(value) for name, value in public if name not in _IDLE_SETTINGS}
    return {name: text for name, text in texts.items() if text is not None}


def _text(value: object) -> str | None:
    """One spelling for settings that mean the same, such as 2, 2.0 and (2, 2)."""
    if isinstance(value, tuple | list):
        texts = [str(_text(item)) for item in value]
        return texts[0] if len(set(texts)) == 1 else f"({', '.join(texts)})"
    if isinstance(value, bool | int | float | str | None):
        return repr(value).removesuffix(".0")
    function = getattr(value, "__name__", None)  # such as a Transformer layer's activation
    return function if isinstance(function, str) else None


def has_fixed_shape(module: nn.Module, name: str, tensor: Tensor) -> bool:
    """A buffer that is not persistent has none, since it may be a cache that grows."""
    return name not in module._non_persistent_buffers_set and not nn.parameter.is_lazy(tensor)


def _shapes(module: nn.Module) -> Iterator[tuple[str, list[int] | None]]:
    for name, tensor in chain(module._parameters.items(), module._buffers.items()):
        if tensor is not None:
            yield name, list(tensor.shape) if has_fixed_shape(module, name, tensor) else None


def check_architecture(model: nn.Module, stored: list[Record]) -> None:
    """Raise a `ValueError` that names the first way in which `model` is not the stored one."""
    for difference in _differences(model, stored):
        raise ValueError(
            f"model= is not the architecture that was exported: {escape(difference, limit=400)}. "
            "Build it as the exported model was built."
        )


def _differences(model: nn.Module, stored: list[Record]) -> Iterator[str]:
    found = {entry["path"]: entry for entry in architecture(model)}
    order = {path: position for position, path in enumerate(found)}
    last: dict[str, str] = {}  # the child of each module that was seen last
    for record in stored:
        path, kind = record.get("path", str), record.get("kind", str)
        if (own := found.pop(path, None)) is None:
            yield f"it has no module '{path}'"
            continue
        subject = f"'{path}'" if path else "the model"
        if kind and own["kind"] != kind:
            its_kind = type(model.get_submodule(path)).__name__
            yield f"{subject} is a {its_kind}, where the bundle has a {kind}"
        yield from _tensor_differences(model, path, own["shapes"], record.get("shapes", dict))
        for name, text in record.map_of("settings", str).items():
            if (own_text := own["settings"].get(name, text)) != text:
                yield f"{subject} has {name}={own_text}, where the bundle has {text}"
        parent = path.rpartition(".")[0]
        in_sequence = path and isinstance(model.get_submodule(parent), nn.Sequential)
        if in_sequence and order[last.get(parent, path)] > order[path]:
            yield f"{subject} comes before '{last[parent]}', where the bundle has it after"
        last[parent] = path
    yield from (f"it has a module '{path}', which the bundle lacks" for path in found)


def _tensor_differences(
    model: nn.Module, path: str, own: dict[str, Any], stored: dict[str, Any]
) -> Iterator[str]:
    buffers = model.get_submodule(path)._buffers
    for name, shape in stored.items():
        if name not in own and name not in buffers:
            yield f"it has no tensor '{joined(path, name)}'"
        elif shape is not None and own.get(name) not in (None, shape):
            ours, theirs = (reprlib.repr(s).strip("[]") for s in (own[name], shape))
            yield f"'{joined(path, name)}' has shape ({ours}), where the bundle has ({theirs})"
    for name in own:
        if name not in stored:
            yield f"it has a tensor '{joined(path, name)}', which the bundle lacks"
