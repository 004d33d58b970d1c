"""Holds a loaded model to requests that follow from the shapes of its inputs alone.

Before its first pass with inputs of some shapes, a copy of the model runs on the client, with
stand-ins for the inputs and for the layers' results. Its calls are the schedule, which the real
pass may not leave. So whatever the model's code does, the server sees only what stand-ins led to.

A model that routes should be refused whatever its input is. The rehearsal therefore notes each
*decision*: a place where the code turns private values into a Python value or into a size. It is
repeated with each decision forced to other outcomes, and the calls must stay the same. Most models
make no decision, and `if mask.all()` makes one that changes no call.
"""

import collections
import contextlib
import copy
import functools
import itertools
import os
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .._client.forward import LayerCall, Leak, Schedule, forward_pass
from .._client.product import Rehearsal, rehearsal, rehearsing
from .._pickles import pickled
from .._plan.geometry import Array
from .sealed import SEALED, SealedWeight, eager, leaves, name_of
from .surgery import client_layers

_SETTINGS = (bool, int, float, complex, str, bytes, type(None), torch.dtype, np.generic)
_SEQUENCES = (list, tuple, collections.deque)
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_TORCH_S_OWN = frozenset(vars(nn.Module())) - {"training", "_buffers", "_modules"}
_LONGEST_STATE = 1024  # a longer list or dict in a module is a table, such as a vocabulary


def _fields(value: object) -> dict[str, Any]:
    """The attributes of an object that may hold a model's tensors or settings, as a cache does."""
    package = type(value).__module__.partition(".")[0]
    is_library_s = package in sys.stdlib_module_names or package in ("numpy", "torch", "pcmm_torch")
    if isinstance(value, type) or (
        is_library_s and not isinstance(value, nn.Module | types.SimpleNamespace)
    ):
        return {}
    state: Any = object.__getstate__(value)
    if isinstance(state, tuple):  # the dictionary, and the slots
        return {**(state[0] or {}), **state[1]}
    return state or {}


def _outline(value: Any, notes: list[object], seen: set[int], *, is_state: bool) -> None:
    """Note all that a pass's requests may depend on: settings, nesting, and the arrays' shapes."""
    if isinstance(value, _SETTINGS):
        notes.append(value)
    elif isinstance(value, Tensor) and value.is_nested:
        notes.append([part.shape for part in value.unbind()])
    elif isinstance(value, Tensor | np.ndarray):
        notes += value.shape, value.dtype
        if is_state and type(value) is Tensor and value.numel() == 1 and not value.is_meta:
            notes.append(value.item())  # a counter, or a switch
    elif id(value) not in seen:
        seen.add(id(value))
        parts: list[Any] = []
        if isinstance(value, PackedSequence):
            notes.append(value.batch_sizes.tolist())
        if isinstance(value, (dict, *_SEQUENCES)):
            notes.append(len(value))
            if not is_state or len(value) <= _LONGEST_STATE:
                parts += itertools.chain(*value.items()) if isinstance(value, dict) else value
        fields = _fields(value)
        notes.append(type(value))
        for name in fields:
            if name not in _TORCH_S_OWN:
                parts.append(fields[name])
        for part in parts:
            _outline(part, notes, seen, is_state=is_state)


class _Copier:
    """Copies what a pass could change. Unlike `copy.deepcopy`, it shares what it cannot copy."""

    def __init__(self, for_array: Callable[[Any], Any]) -> None:
        self._for_array = for_array
        self._done: dict[int, tuple[Any, Any]] = {}

    def __call__(self, value: Any) -> Any:
        if isinstance(value, _SETTINGS):
            return value
        if id(value) not in self._done:
            self._done[id(value)] = value, self._copy(value)
        return self._done[id(value)][1]

    def _copy(self, value: Any) -> Any:
        if isinstance(value, Tensor | np.ndarray):
            return self._for_array(value)
        if isinstance(value, PackedSequence):
            return value._replace(data=self(value.data))
        if isinstance(value, tuple):
            return getattr(type(value), "_make", type(value))([self(item) for item in value])
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self(value.__self__))
        if isinstance(value, functools.partial):
            return functools.partial(self(value.func), *self(value.args), **self(value.keywords))
        if isinstance(value, LoadedForward):
            return self(value.__wrapped__)
        fields = _fields(value)
        if not fields and not isinstance(value, (dict, set, *_SEQUENCES)):
            return value
        try:
            is_module = isinstance(value, nn.Module)
            new: Any = object.__new__(type(value)) if is_module else copy.copy(value)
        except (TypeError, RuntimeError, copy.Error):
            return value
        self._done[id(value)] = value, new  # before it is filled, as it may refer to itself
        if new is not value:
            if isinstance(value, (dict, *_SEQUENCES)):
                for key, item in list(
                    value.items() if isinstance(value, dict) else enumerate(value)
                ):
                    new[key] = self(item)
            for name, item in list(fields.items()):
                object.__setattr__(new, name, self(item))
        return new


class _Script(NamedTuple):
    """How one rehearsal goes.

    Attributes:
        seed: Of the stand-ins. Those of seed 0 are the most likely to be valid inputs.
        real_inputs: To learn the lengths of packed sequences, or whether the input is at fault.
        all_hooks: For a model that needs the hooks that it got after it was loaded. Those are
            most often a user's, who would take the stand-ins for results.
        forced: For some decisions, the value that each meets in place of its own.
        lengths: Those of packed sequences. They count as shapes, so they never vary.
    """

    seed: int = 0
    real_inputs: bool = False
    all_hooks: bool = False
    forced: Mapping[int, float] = {}
    lengths: Sequence[Tensor] = ()
    most_calls: float = float("inf")


class _TooLong(BaseException):
    """Ends a rehearsal, which the model's own handlers must not prevent."""


_SCALES = (1.0, 4.0, 0.25, 16.0)  # of the stand-ins, by seed
_MOST_FORCED = 100  # turns of a loop, which a forced decision might never leave
_MOST_TURNS = 5000  # of a loop that waits for stand-ins to converge
_BY_SHAPE_ALONE = {
    *("empty_like", "full_like", "ones_like", "rand_like", "randint_like", "randn_like"),
    *("zeros_like", "new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros"),
}
_TO_PYTHON = ("tolist", "numpy", "__array__")
_MASKS = (torch.bool, torch.uint8)


def _tensors(value: object) -> list[Tensor]:
    return [x for x in leaves(value) if isinstance(x, Tensor) and not isinstance(x, SealedWeight)]


def _is_list_of_values(value: object) -> bool:
    values = leaves(value) if isinstance(value, list | tuple | dict) else []
    return any(type(each) in (int, float, str) for each in values)


def _storage(tensor: Tensor) -> object:
    """What a tensor shares with its views."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


def _other_values(dtype: torch.dtype) -> set[float]:
    if dtype == torch.bool:
        return {0, 1}
    return {0, 1, 100, -100} if dtype.is_floating_point else {0, 1, 100}


def _replaced(value: Any, chosen: Container[int], fill: float) -> Any:
    """Arguments, with `fill` in each of the tensors whose identities are `chosen`."""
    if type(value) in (list, tuple):
        return type(value)(_replaced(item, chosen, fill) for item in value)
    if type(value) is dict:
        return {name: _replaced(item, chosen, fill) for name, item in value.items()}
    return torch.full_like(value, fill) if id(value) in chosen else value


class _Run(Rehearsal):
    """One rehearsal. `decisions` has, for each, the values that might give it another outcome."""

    def __init__(self, script: _Script) -> None:
        self.script = script
        self.calls: list[LayerCall] = []
        self.decisions: dict[int, set[float]] = {}
        self.lengths: list[Tensor] = []
        self.error: Exception | None = None
        self.strays: list[str] = []  # layers that were called on another thread
        self.takes_arrays = False  # or lists, whose values become tensors unseen
        self._random = np.random.default_rng(script.seed)
        self._turns = collections.Counter[int]()
        self._private = weakref.WeakSet[object]()
        self._shared = weakref.WeakSet[object]()

    def play(self, forward: "LoadedForward", hooks: Container[int], inputs: Any) -> None:
        """`hooks` has the keys of those that the model had when it was loaded."""

        def drop_later_hooks(module: nn.Module) -> None:
            for table in (vars(module)[name] for name in _HOOKS):
                for key in [key for key in table if key not in hooks]:
                    del table[key]

        module, forward = _Copier(self._state)((forward.module, forward))
        for part in module.modules():
            if not self.script.all_hooks:
                drop_later_hooks(part)
            if SEALED in vars(part):
                part.register_forward_pre_hook(self._stay_on_this_thread)
        self.takes_arrays = any(map(_is_list_of_values, (*inputs[0], *inputs[1].values())))
        args, kwargs = _Copier(self._input)(inputs)
        try:
            with torch.random.fork_rng([]), rehearsing(self), _Functions(self), _Operators(self):
                forward(*args, **kwargs)
        except _TooLong:
            pass
        except Exception as error:
            self.error = error

    def _stay_on_this_thread(self, module: nn.Module, inputs: object) -> None:
        """Another thread knows of no rehearsal and no schedule, and would send requests."""
        if rehearsal.get() is None:
            self.strays += vars(module)[SEALED].values()
            raise RuntimeError("an encrypted layer was called on another thread")

    def __call__(self, layer: Any, x: Array, bias: Array | None, exact: bool) -> Array:
        self.calls.append(LayerCall.of(layer, x.shape))
        if len(self.calls) > self.script.most_calls:
            raise _TooLong
        return self._normal(layer.geometry.output_shape(x.shape))

    def _normal(self, shape: Sequence[int]) -> Array:
        return self._random.standard_normal(shape, np.float32) * _SCALES[self.script.seed]

    def _state(self, value: Tensor | Array) -> Any:
        """A module's own array. Floats that are not parameters may be left by earlier inputs."""
        if isinstance(value, SealedWeight | np.ndarray):
            return value
        if isinstance(value, nn.Parameter):
            self._shared.add(_storage(value))
            return nn.Parameter(value.detach(), value.requires_grad)
        tensor = value.detach().clone()
        if tensor.is_floating_point() and tensor.numel() > 1:
            self.mark(tensor)
        return tensor

    def _input(self, value: Tensor | Array) -> Any:
        if isinstance(value, np.ndarray):
            self.takes_arrays, array = True, value.copy()
            if not self.script.real_inputs and array.dtype.kind in "biuf":
                array[...] = self._stand_in(array.shape, array.dtype.kind == "f")
            return array
        if isinstance(value, SealedWeight):
            return value
        tensor = value.detach().clone()
        is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if is_dense and not self.script.real_inputs:
            values = self._stand_in(tensor.shape, tensor.is_floating_point())
            tensor.copy_(torch.from_numpy(np.asarray(values)))
        self.mark(tensor)
        return tensor

    def _stand_in(self, shape: Sequence[int], is_float: bool) -> Array:
        if self.script.seed:
            return self._normal(shape) if is_float else self._random.integers(0, 2, shape)
        return self._random.random(shape, np.float32) if is_float else np.ones(shape, np.int8)

    def mark(self, value: object) -> None:
        self._private.update(map(_storage, _tensors(value)))

    def private(self, value: object) -> list[Tensor]:
        """The tensors in `value` that depend on the inputs' values."""
        return [tensor for tensor in _tensors(value) if _storage(tensor) in self._private]

    def is_shared(self, value: object) -> bool:
        """Whether it is a parameter of the real model, which a rehearsal must not change."""
        return isinstance(value, Tensor) and _storage(value) in self._shared

    def decide(self, others: set[float]) -> float | None:
        """Note a decision of the code that is running. Returns the value that it must meet."""
        frame: Any = sys._getframe()
        stack = []
        while frame is not None and frame.f_code is not _Run.play.__code__:
            stack.append((frame.f_code, frame.f_lasti))
            frame = frame.f_back
        self.decisions.setdefault(place := hash(tuple(stack)), set()).update(others)
        self._turns[place] += 1
        rounds, rest = divmod(self._turns[place], _MOST_TURNS)
        if not rest:
            return rounds % 2
        return self.script.forced.get(place) if self._turns[place] <= _MOST_FORCED else None

    def deciding(self, operands: Sequence[Tensor], arguments: Any) -> Any:
        """The `arguments` for a call whose course depends on the values of `operands`."""
        if not operands or (fill := self.decide(_other_values(operands[0].dtype))) is None:
            return arguments
        return _replaced(arguments, set(map(id, operands)), fill)


class _Functions(TorchFunctionMode):
    """Sees what is no operator of torch's: lists, numpy's arrays, and the use of sealed weights."""

    def __init__(self, run: _Run) -> None:
        super().__init__()
        self._run = run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run, given = self._run, (args, kwargs or {})
        is_sealed = any(isinstance(leaf, SealedWeight) for leaf in leaves(given))
        if is_sealed:  # integers pick among its matrices, as a router picks experts
            integers = [x for x in run.private(given) if x.dtype in (torch.int32, torch.int64)]
            given = run.deciding(integers, given)
        elif name_of(func) in _TO_PYTHON:
            given = run.deciding(run.private(given), given)
        before = len(run.calls)
        result = func(*given[0], **given[1])
        if len(run.calls) > before:
            run.mark(result)
        return result


class _Operators(TorchDispatchMode):
    """Follows private values from tensor to tensor, and sees them become numbers or sizes."""

    def __init__(self, run: _Run) -> None:
        super().__init__()
        self._run = run

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or else torch would take seconds to import its compiler."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run, kwargs, name = self._run, kwargs or {}, func.overloadpacket.__name__
        if torch.is_inference_mode_enabled():  # under which operators such as `item` arrive whole
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        if func._schema.is_mutable and args and run.is_shared(args[0]):
            return args[0]
        if name == "_pack_padded_sequence":
            return self._pack(func, *args)
        private = run.private((args, kwargs))
        if private and torch.Tag.dynamic_output_shape in func.tags:
            args = run.deciding(self._sizing(name, args), args)
        result = func(*args, **kwargs)
        if private and torch.Tag.data_dependent_output in func.tags:
            kind = {bool: torch.bool, int: torch.int64}.get(type(result), torch.float64)
            fill = run.decide(_other_values(kind) - {result})
            return result if fill is None else type(result)(fill)
        if (private and name not in _BY_SHAPE_ALONE) or (name == "lift_fresh" and run.takes_arrays):
            run.mark(result)
        return result

    def _sizing(self, name: str, args: Sequence[Any]) -> list[Tensor]:
        """The private operands whose values give an operator's result its shape."""
        if name in ("index", "masked_select"):
            return [mask for mask in self._run.private(args[1]) if mask.dtype in _MASKS]
        return self._run.private(args[0])

    def _pack(self, func: Any, padded: Tensor, lengths: Tensor, *options: Any) -> Any:
        run = self._run
        if len(run.lengths) < len(run.script.lengths):
            lengths = run.script.lengths[len(run.lengths)]
        run.lengths.append(lengths)
        rows, batch_sizes = func(padded, lengths, *options)
        run.mark(rows)
        return rows, batch_sizes


def _differing(first: Sequence[LayerCall], second: Sequence[LayerCall]) -> list[str]:
    """The layers that two passes call differently, or failing that, in another order."""
    ours, theirs = collections.Counter(first), collections.Counter(second)
    calls = [call for call in (*first, *second) if ours[call] != theirs[call]]
    calls = calls or [call for call, other in zip(first, second, strict=True) if call != other]
    return [call.layer.name for call in calls]


_REMEMBERED = 256
_MOST_REHEARSALS = 64

# A rehearsal puts back the filters of warnings and torch's random state, which all threads share.
_one_at_a_time = threading.RLock()
os.register_at_fork(after_in_child=_one_at_a_time._at_fork_reinit)  # type: ignore[attr-defined]


@pickled
class LoadedForward:
    """Takes the place of `forward` in a loaded module, so that each call of it is one pass."""

    def __init__(self, module: nn.Module, layers: int, *, holds: bool) -> None:
        """If it `holds`, the pass keeps to a schedule."""
        self.module, self._own = module, vars(module).get("forward")
        self._layers, self._holds = layers, holds
        self._hooks = _hook_keys(module)
        self._schedules: dict[int, Sequence[LayerCall]] = {}  # by the outline of the inputs
        self._cleared: set[int] = set()  # the rehearsals whose decisions changed no call

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_schedules": {}, "_cleared": set()}

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """`inspect.signature` follows this, and `generate` reads the signature."""
        forward: Callable[..., Any] = self._own or type(self.module).forward.__get__(self.module)
        return forward

    def __getattr__(self, name: str) -> Any:
        if name not in ("__name__", "__qualname__", "__code__", "__func__", "__self__"):
            raise AttributeError(f"a loaded module's forward has no attribute {name!r}")
        return getattr(self.__wrapped__, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._passing((args, kwargs)):
            return self.__wrapped__(*args, **kwargs)

    @contextlib.contextmanager
    def _passing(self, inputs: Any) -> Iterator[None]:
        with forward_pass(self._layers, must_end=True) as running:
            if not self._holds or running.schedule is not None or rehearsal.get() is not None:
                yield
                return
            key, schedule = self._schedule(inputs)
            try:
                with running.held_to(schedule):
                    yield
            finally:
                if schedule.was_left:  # perhaps for a setting that the outline misses
                    self._schedules.pop(key, None)

    @eager
    def _schedule(self, inputs: Any) -> tuple[int, Schedule]:
        notes: list[object] = [torch.is_grad_enabled()]
        _outline(self.module, notes, set(), is_state=True)
        _outline(inputs, notes, set(), is_state=False)
        key = hash(repr(notes))
        if (calls := self._schedules.get(key)) is not None:
            return key, Schedule(calls)
        with _one_at_a_time, warnings.catch_warnings(action="ignore"):
            first = self._first_rehearsal(inputs)
            if first.error is None:
                self._try_other_outcomes(first, inputs)
        if len(self._schedules) + len(self._cleared) > _REMEMBERED:
            self._schedules, self._cleared = {}, set()
        if first.error is None and not first.lengths:
            self._schedules[key] = first.calls
        return key, Schedule(first.calls, first.error)

    def _rehearse(self, script: _Script, inputs: Any) -> _Run:
        (run := _Run(script)).play(self, self._hooks, inputs)
        if run.strays:
            raise Leak(run.strays, "they run on threads of their own, out of sight").refusal()
        return run

    def _first_rehearsal(self, inputs: Any) -> _Run:
        """The most cautious one that reaches its end, or else the first, as far as it came.

        Its calls are those of stand-ins, unless the real values can have had no part in them.
        """
        scripts = [_Script()]
        if not _hook_keys(self.module) <= self._hooks:
            scripts.append(_Script(all_hooks=True))
        failures = []
        for script in scripts:
            run = self._rehearse(script, inputs)
            if run.error is None and not run.lengths:
                return run
            real = self._rehearse(script._replace(real_inputs=True), inputs)
            if real.error is None:
                if not real.decisions and not real.takes_arrays:
                    return real
                run = self._past_its_checks(script._replace(lengths=real.lengths), inputs)
                if run.error is None:
                    return run
            run.error = run.error or real.error
            failures.append(run)
        return failures[0]

    def _past_its_checks(self, script: _Script, inputs: Any) -> _Run:
        """For a model that rejects stand-ins: force the last decision before each failure."""
        first = run = self._rehearse(script, inputs)
        scripts = collections.deque[_Script]()
        for _ in range(_MOST_REHEARSALS):
            if run.error is None:
                return run
            free = [place for place in run.decisions if place not in run.script.forced]
            scripts += _variations(run.script, run, {*run.script.forced, *free[:-1]})
            if not scripts:
                break
            run = self._rehearse(scripts.popleft(), inputs)
        return first

    def _try_other_outcomes(self, first: _Run, inputs: Any) -> None:
        """Refuse the model if other values lead to other calls."""
        if not first.decisions or (key := hash((*first.calls, *first.decisions))) in self._cleared:
            return
        usual = first.script._replace(lengths=first.lengths, most_calls=2 * len(first.calls) + 100)
        scripts, known = collections.deque(_variations(usual, first, ())), set(first.decisions)
        layers: list[str] = []
        has_failed = False
        for _ in range(_MOST_REHEARSALS):
            if not scripts:
                break
            run = self._rehearse(script := scripts.popleft(), inputs)
            has_failed |= run.error is not None
            layers += _leaked(first, run)
            scripts += _variations(script, run, known)  # as with the second half of `a and b`
            known.update(run.decisions)
        # One value cannot be forced where others must fit it, as counts must add up to the rows.
        if has_failed or layers or scripts:
            for seed in range(1, len(_SCALES)):
                layers += _leaked(first, self._rehearse(usual._replace(seed=seed), inputs))
        if layers:
            raise Leak(layers, "the model's code routes by them").refusal()
        self._cleared.add(key)


def _variations(script: _Script, run: _Run, known: Container[int]) -> list[_Script]:
    """`script`, with each other outcome of each decision that is new in `run`."""
    return [
        script._replace(forced={**script.forced, place: value})
        for place, values in run.decisions.items()
        if place not in known
        for value in sorted(values)
    ]


def _leaked(first: _Run, other: _Run) -> list[str]:
    """A rehearsal that fails has shown something only if it left the path before that."""
    expected = first.calls if other.error is None else first.calls[: len(other.calls)]
    return _differing(expected, other.calls)


def _hook_keys(model: nn.Module) -> set[int]:
    return {key for module in model.modules() for name in _HOOKS for key in vars(module)[name]}


def wrap_forwards(model: nn.Module, *, holds: bool) -> None:
    """Give a `LoadedForward` to the model, and to each part that a program could call by itself.

    One of torch's own layers needs none, as its calls follow from its input's shape.
    """
    for module in model.modules():
        is_layer = type(module).__module__.startswith("torch.nn.") and not module._modules
        if (module is model or not is_layer) and (layers := len(client_layers(module))):
            vars(module)["forward"] = LoadedForward(module, layers, holds=holds and not is_layer)
