"""What a bundle records of a PyTorch model's architecture, to know a skeleton of another.

Besides its modules and tensors, a model has plain values that its forward pass reads: numbers,
switches, names and functions, on a module or in a configuration that the module holds. Those that
the pass itself changes, such as a counter or the list of merged adapters, are *state*, and a loaded
model gets the bundle's, as it does its tensors. So it does with those that serve training alone.
The others are *settings*, in which a skeleton must agree with the bundle.
"""

import argparse
import ast
import contextlib
import dis
import enum
import functools
import hashlib
import re
import reprlib
import types
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._io.record import Record
from .._io.terminal import escape
from .bytecode import (
    Accesses,
    CallGraph,
    enclosed,
    functions_in,
    hooks_of,
    is_library,
    is_library_code,
    own_classes,
)
from .sites import joined

_TORCH = ("torch.nn.modules.", "torch.ao.nn.")

# What says where or how the key holder runs the model, and is for the key holder to choose. Hooks
# are in no bundle, so neither is a flag that says that they are installed.
_OWN_CHOICE = re.compile(
    "_?(training|forward|device|dtype|verbose|debug|use_cache|use_nested_tensor|return_dict"
    "|output_attentions|output_hidden_states|attn_implementation|.*checkpoint.*|.*hook.*)"
)
# What is often set for training alone, though the code that reads it may not show that. To take a
# setting for state by mistake does no harm, since the model then gets the bundle's value.
_FOR_TRAINING = re.compile("drop|momentum|inplace|sparse|inference|token_id", re.IGNORECASE)

_TENSOR = "tensor"
"""Stands for state that is a tensor, whose values the client half has under its name."""

_LONGEST_SETTING = 120  # a longer one is known by its start and its hash
_LONGEST_STATE = 2000
_DEEPEST = 6


def architecture(model: nn.Module) -> list[dict[str, Any]]:
    """For each module: its class, its settings and state, and its tensors' shapes, as JSON."""
    reader, records = _Reader(model), []
    for path, module in model.named_modules(remove_duplicate=False):
        settings, state = _settings_and_state(reader.values[module])
        shapes = dict(_shapes(module))
        record = {"path": path, "kind": _kind(module), "settings": settings, "shapes": shapes}
        if state:
            record["state"] = state
        records.append(record)
    return records


def _kind(module: nn.Module) -> str:
    """The class of a module with no children. What holds others is known by what it holds."""
    return "" if list(module.children()) else type(module).__name__


class _Value(NamedTuple):
    """Something that the forward pass reads. State has a `holder`, a dict that has it as `key`."""

    value: Any
    text: str | None
    holder: dict[str, Any] | None = None
    key: str = ""
    is_changed: bool = False


def _is_opaque(function: types.FunctionType) -> bool:
    return is_library_code(function) and not (function.__module__ or "").startswith(_TORCH)


class _Reader:
    """Finds the `values` of each module, by their dotted names."""

    def __init__(self, model: nn.Module) -> None:
        entries = list(hooks_of(model))
        for module in model.modules():
            for holder in (module, *own_classes(type(module))):
                entries += (vars(holder).get(name) for name in ("forward", "__call__"))
        self._graph = CallGraph(model, _is_opaque)
        self.accesses = Accesses().including(self._graph.reached(entries))
        self._seen: dict[int, object] = {}  # a configuration counts at the first module that has it
        self.values = {module: dict(self._of_module(module)) for module in model.modules()}

    def _of_module(self, module: nn.Module) -> Iterator[tuple[str, _Value]]:
        attributes = {
            name: value
            for kind in reversed(own_classes(type(module)))
            for name, value in vars(kind).items()
            if _is_default(value) and not name.startswith("__")
        }
        attributes |= vars(module)
        is_torchs = any(kind.__module__.startswith(_TORCH) for kind in own_classes(type(module)))
        for name, value in attributes.items():
            if name in self.accesses.read and name not in nn.Module.__annotations__:
                if is_torchs and type(value) in (tuple, list) and _is_uniform(value):
                    value = value[0]  # torch takes a size of 2 for (2, 2)
                yield from self._entry((name,), value, vars(module), type(module).__name__)

    def _entry(
        self, path: tuple[str, ...], value: Any, holder: dict[str, Any] | None, owner: str = ""
    ) -> Iterator[tuple[str, _Value]]:
        """`owner` is the name of the class that has the value."""
        name, key, accesses = ".".join(path), path[-1], self.accesses
        if _OWN_CHOICE.fullmatch(key) or len(path) > _DEEPEST:
            return
        is_changed = key in accesses.changed
        is_idle = key in accesses.read and key not in accesses.read_in_eval
        is_for_training = is_idle or _FOR_TRAINING.search(f"{owner}.{key}")
        if holder is not None and (is_changed or (is_for_training and _literal(value))):
            yield name, _Value(value, _text(value), holder, key, is_changed)
            return
        parts, its_holder = self._parts(key, value)
        if not (parts and isinstance(value, Mapping)):
            yield name, _Value(value, _text(value))
        for part, item in parts.items():
            yield from self._entry((*path, part), item, its_holder)

    def _parts(self, name: str, value: Any) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """What counts within `value` by a name of its own, and the dict that holds it, if any."""
        if isinstance(value, types.FunctionType) and "<" in value.__qualname__:
            return _inside_function(value), None
        if isinstance(value, functools.partial):
            arguments = {str(index): item for index, item in enumerate(value.args)}
            return {"func": value.func, **arguments, **value.keywords}, None
        if isinstance(value, list | tuple):
            others = ((index, item) for index, item in enumerate(value) if not _is_simple(item))
            return {str(index): item for index, item in others}, None
        if isinstance(value, Mapping):
            # Where the code spells out keys, as of hyperparameters, the others are not for it.
            named = {key: item for key, item in value.items() if key in self.accesses.read}
            if named and name not in self.accesses.looked_up:
                return named, value if isinstance(value, dict) else None
            if all(map(_is_simple, value.values())):
                return {}, None
            return {str(key): item for key, item in value.items()}, None
        if not _has_attributes(value) or id(value) in self._seen:
            return {}, None
        self._seen[id(value)] = value
        if callable(value):
            self.accesses = self.accesses.including(self._graph.reached([type(value).__call__]))
        public = (name for name in vars(value) if not name.startswith("_"))
        read = {name: vars(value)[name] for name in public if name in self.accesses.read}
        return read, vars(value)


def _is_default(value: object) -> bool:
    """Whether a class's attribute is a module's default. Its methods and tables are its code."""
    return isinstance(value, bool | int | float | str | types.BuiltinFunctionType | None)


def _is_uniform(items: Any) -> bool:
    return len(items) > 0 and all(type(item) in (int, float) and item == items[0] for item in items)


def _is_simple(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_simple, value))
    return isinstance(value, bool | int | float | str | np.generic | None)


def _has_attributes(value: object) -> bool:
    """Whether it is a configuration or the like, and not a library's object such as a logger."""
    if isinstance(value, types.SimpleNamespace | argparse.Namespace):
        return True
    if isinstance(value, nn.Module | Tensor | type | enum.Enum):
        return False
    return hasattr(value, "__dict__") and not is_library(type(value).__module__)


def _inside_function(function: types.FunctionType) -> dict[str, Any]:
    """What tells one lambda or local function from another, under any version of Python."""
    steps = list(dis.get_instructions(function))
    loads = [step.argval for step in steps if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT")]
    numbers = {number for number in loads if isinstance(number, int | float)}
    operators = {step.argrepr for step in steps if step.opname == "BINARY_OP"} - {"[]"}
    parts: dict[str, Any] = {"numbers": numbers, "operators": operators}
    parts["attributes"] = {s.argval for s in steps if s.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    for index, value in enumerate(enclosed(function)):
        is_function = functions_in(value) or isinstance(value, types.BuiltinFunctionType)
        if is_function or (_is_simple(value) and not isinstance(value, list)):
            parts[f"closure{index}"] = value
    return parts


def _text(value: Any) -> str | None:
    """One spelling for values that mean the same, such as 2 and 2.0. Tensors have none."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, enum.Enum):
        value = value.value
    if isinstance(value, bool | int | float | str | None):
        return repr(value).removesuffix(".0")
    if isinstance(value, nn.Module | Tensor):
        return None
    if isinstance(value, Mapping):
        if not all(map(_is_simple, value.values())):
            return None
        entries = sorted(f"{_text(key)}: {_text(item)}" for key, item in value.items())
        return f"{{{', '.join(entries)}}}"
    if isinstance(value, list | tuple | set | frozenset):
        texts = [text for item in value if (text := _text(item)) is not None]
        if isinstance(value, set | frozenset):
            texts.sort()
        if len(texts) < len(value):
            return None
        return texts[0] if len(texts) == 1 else f"({', '.join(texts)})"
    if callable(value):  # such as a Transformer layer's activation
        name = getattr(value, "__name__", None)
        return name if isinstance(name, str) else type(value).__name__
    return None


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST_SETTING:
        return text
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
    return f"{text[:40]}... (SHA-256 {digest[:32]})"


def _literal(value: Any) -> str | None:
    """What gives `value` again. A dict with entries is a cache, as a rule, of the owner's data."""
    if isinstance(value, Tensor):
        return _TENSOR
    is_plain = _is_simple(value) or (isinstance(value, set) and all(map(_is_simple, value)))
    if not is_plain and not (type(value) is dict and not value):
        return None
    text = repr(value)
    if isinstance(value, set) and value:
        text = f"{{{', '.join(sorted(map(repr, value)))}}}"
    try:
        return text if len(text) <= _LONGEST_STATE and ast.literal_eval(text) == value else None
    except (ValueError, SyntaxError):
        return None


def _settings_and_state(values: Mapping[str, _Value]) -> tuple[dict[str, str], dict[str, str]]:
    settings, state = {}, {}
    # Half of a cache, such as its length, would mislead the code. A skeleton then keeps its own.
    is_whole = all(_literal(each.value) for each in values.values() if each.is_changed)
    for name, each in values.items():
        if each.holder is None and each.text is not None:
            settings[name] = _shortened(each.text)
        elif each.holder is not None and (is_whole or not each.is_changed):
            state[name] = str(_literal(each.value))
    return settings, state


def has_fixed_shape(module: nn.Module, name: str, tensor: Tensor) -> bool:
    """A buffer that is not persistent has none, since it may be a cache that grows."""
    return name not in module._non_persistent_buffers_set and not nn.parameter.is_lazy(tensor)


def _shapes(module: nn.Module) -> Iterator[tuple[str, list[int] | None]]:
    for name, tensor in chain(module._parameters.items(), module._buffers.items()):
        if tensor is not None:
            yield name, list(tensor.shape) if has_fixed_shape(module, name, tensor) else None


def conform(model: nn.Module, stored: list[Record]) -> None:
    """Give `model` the stored state, or raise a `ValueError` that names its first difference."""
    reader = _Reader(model)
    for difference in _differences(model, reader, stored):
        raise ValueError(
            f"model= is not the architecture that was exported: {escape(difference, limit=400)}. "
            "Build it as the exported model was built."
        )
    for record in stored:
        if "state" in record.fields:
            _set_state(model.get_submodule(record.get("path", str)), reader, record)


def _set_state(module: nn.Module, reader: _Reader, record: Record) -> None:
    """The skeleton's own code decides what is state, so a bundle can set nothing else."""
    for name, text in record.map_of("state", str).items():
        own = reader.values[module].get(name)
        if own is not None and own.holder is not None:
            own.holder[own.key] = _parsed(record, text)
        elif name in reader.accesses.changed and not hasattr(module, name):  # set at a first call
            vars(module)[name] = _parsed(record, text)


def _parsed(record: Record, text: str) -> Any:
    if text == _TENSOR:
        return torch.empty(0, device="cpu")  # until the stored tensors take their places
    with contextlib.suppress(ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        if len(text) <= _LONGEST_STATE:
            return ast.literal_eval(text)
    raise record.error("state", f"has {reprlib.repr(text)}, which is no plain value")


def _differences(model: nn.Module, reader: _Reader, stored: list[Record]) -> Iterator[str]:
    modules = dict(model.named_modules(remove_duplicate=False))
    order = {path: position for position, path in enumerate(modules)}
    last: dict[str, str] = {}  # the child of each module that was seen last
    settings: list[str] = []  # these come last, as a module or a shape is plainer to see
    for record in stored:
        path, kind = record.get("path", str), record.get("kind", str)
        if (module := modules.pop(path, None)) is None:
            yield f"it has no module '{path}'"
            continue
        subject = f"'{path}'" if path else "the model"
        if kind and _kind(module) != kind:
            yield f"{subject} is a {type(module).__name__}, where the bundle has a {kind}"
        yield from _tensor_differences(module, path, record.get("shapes", dict))
        for name, text in record.map_of("settings", str).items():
            # Another version of the model's library may lack a setting, or have more.
            own = reader.values[module].get(name)
            if own and own.text and text not in (own.text, _shortened(own.text)):
                own_text = _shortened(own.text)
                settings.append(f"{subject} has {name}={own_text}, where the bundle has {text}")
        parent = path.rpartition(".")[0]
        in_sequence = path and isinstance(model.get_submodule(parent), nn.Sequential)
        if in_sequence and order[last.get(parent, path)] > order[path]:
            yield f"{subject} comes before '{last[parent]}', where the bundle has it after"
        last[parent] = path
    yield from (f"it has a module '{path}', which the bundle lacks" for path in modules)
    yield from settings


def _tensor_differences(module: nn.Module, path: str, stored: dict[str, Any]) -> Iterator[str]:
    own = dict(_shapes(module))
    for name, shape in stored.items():
        if name not in own and name not in module._buffers:
            yield f"it has no tensor '{joined(path, name)}'"
        elif shape is not None and own.get(name) not in (None, shape):
            ours, theirs = (reprlib.repr(s).strip("[]") for s in (own[name], shape))
            yield f"'{joined(path, name)}' has shape ({ours}), where the bundle has ({theirs})"
    for name in own:
        if name not in stored:
            yield f"it has a tensor '{joined(path, name)}', which the bundle lacks"
