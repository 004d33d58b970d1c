"""Learns, with no input, which tensors a model multiplies by, and along which axes.

A module whose own code names a weight has its `forward` run on a scratch copy, with a stand-in for
each input and with its children's calls left out. A wrong guess here cannot give a wrong number:
a real call is matched against the layers anew, and is refused if they do not fit.
"""

import contextlib
import dataclasses
import dis
import functools
import inspect
import io
import logging
import sys
import warnings
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .._errors import UnsupportedError
from .._plan.geometry import ConvGeometry
from .bytecode import CallGraph, codes_in, hooks_of, is_library_code, other_methods
from .cloning import fix_derived_weights, held_tensors, replacing_tensors, replicate
from .contraction import Grid, by_source, contract, fewest_tiles, form_for, split_factor
from .convolutions import block_of, by_group, convolution, differs_in_padding_at_most
from .products import grouped_matmul, matmul
from .sealed import (
    SealedWeight,
    by_position,
    dispatch,
    has_sealed,
    is_handled,
    leaves,
    mapped,
    name_of,
    sealed_in,
)
from .sites import Form, SealedTensor, Site, bare_sites, is_ordinary, with_forms, with_second_names
from .views import CASTS, JOINS, MOVES, SCALINGS

_T = TypeVar("_T")

_MOST_RUNS = 48
_PATIENCE = 100  # visits to one branch, after which its answer changes, so that loops end
_MOST_LAYERS = 1024
"""In one tensor. With more, the model looks rows up in a table, and the server would see which."""

_FACTS = {
    "dtype": torch.float32,
    "device": torch.device("cpu"),
    "layout": torch.strided,
    **dict.fromkeys(("is_cuda", "is_meta", "is_nested", "is_sparse", "requires_grad"), False),
    "keys": tuple,
}
_BINARY = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OPERATORS = (
    *(side + name for name in _BINARY for side in ("", "r", "i")),
    *("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "round"),
    *("getitem", "setitem", "call"),
)

_tracer: ContextVar["Tracer"] = ContextVar("pcmm_tracer")


class Run:
    """One way through a function. A branch takes the answer in `wanted`, or else its first."""

    def __init__(self, wanted: dict[Hashable, int]) -> None:
        self.taken: dict[Hashable, tuple[int, int]] = {}  # the answer, and how many there are
        self._wanted = wanted
        self._visits: Counter[Hashable] = Counter()
        # Where torch asks for a size and not for a tensor, it reads this value.
        self.unknown = torch.ones((), dtype=torch.int64, device="cpu").as_subclass(Unknown)
        vars(self.unknown)["_run"] = self

    def choose(self, branch: Hashable, answers: Sequence[_T]) -> _T:
        first, _ = self.taken.setdefault(branch, (self._wanted.get(branch, 0), len(answers)))
        self._visits[branch] += 1
        turn = self._visits[branch] // _PATIENCE
        if turn > len(answers):
            raise RecursionError("a loop does not end")
        return answers[(first + turn) % len(answers)]

    def call(self, function: Callable[..., Any], every: bool) -> Any:
        """Unless `every` argument is to be given, each that has a default is a branch."""
        signature = inspect.signature(function)
        given = signature.bind_partial()
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                given.arguments[name] = [self.unknown] * self.choose(name, (1, 0, 2, 3))
            elif parameter.kind is not parameter.VAR_KEYWORD:
                required = parameter.default is parameter.empty
                if required or every or self.choose(name, (False, True)):
                    given.arguments[name] = self.unknown
        return function(*given.args, **given.kwargs)


def explore(attempt: Callable[[Run], bool]) -> None:
    """Repeat `attempt`, which says if it got to the end, until each branch has had each answer."""
    queue: deque[dict[Hashable, int]] = deque([{}])
    tried: set[tuple[Hashable, int, bool]] = set()  # apart for the runs that failed
    passable: dict[Hashable, int] = {}
    for _ in range(_MOST_RUNS):
        if not queue:
            return
        run = Run(passable | queue.popleft())
        ended = attempt(run)
        before: dict[Hashable, int] = {}
        for branch, (answer, count) in run.taken.items():
            tried.add((branch, answer, ended))
            for other in range(count):
                if not tried & {(branch, other, ended), (branch, other, True)}:
                    tried.add((branch, other, ended))
                    if ended:
                        queue.append(before | {branch: other})
                    else:  # the last branch is the likeliest cause of the failure
                        queue.appendleft(before | {branch: other})
            before[branch] = answer
        if ended:
            passable = before | passable


def _branch() -> Hashable:
    """The place in the code that asked a question of an `Unknown`."""
    frame = sys._getframe(2)
    return frame.f_code, frame.f_lasti


class Unknown(Tensor):
    """Whatever depends on the input: a tensor, a shape, a number, a cache."""

    _run: Run

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _tracer.get().call(func, args, kwargs or {})

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_"):
            return object.__getattribute__(self, name)
        if name in _FACTS:
            return _FACTS[name]
        if callable(getattr(Tensor, name, None)):
            return functools.partial(_operation(name), self)
        return self

    def __setattr__(self, name: str, value: object) -> None:
        _operation("__call__")(self, value)

    def __bool__(self) -> bool:
        return self._run.choose(_branch(), (False, True))

    def __contains__(self, item: object, /) -> bool:
        return self._run.choose(_branch(), (False, True))

    def __len__(self) -> int:
        return self._run.choose(_branch(), (1, 2, 3, 4))

    def __iter__(self) -> Iterator[Any]:
        """As many as the caller is about to unpack, or else one."""
        frame = sys._getframe(1)
        code, count = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
        more = {"UNPACK_SEQUENCE": count, "UNPACK_EX": count + 1}
        return iter([self] * more.get(dis.opname[code], 1))

    def __index__(self) -> int:
        return 1

    def __int__(self) -> int:
        return 1

    def __float__(self) -> float:
        return 1.0

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return "<unknown>"

    def __format__(self, format_spec: str) -> str:
        return repr(self)


def _operation(name: str) -> Callable[..., Any]:
    def method(self: Unknown, /, *args: Any, **kwargs: Any) -> Any:
        return self.__torch_function__(getattr(Tensor, name, method), (), (self, *args), kwargs)

    return method


for _name in _OPERATORS:
    setattr(Unknown, f"__{_name}__", _operation(f"__{_name}__"))


@dataclasses.dataclass
class Weight:
    """What is known so far of one tensor."""

    values: Tensor
    forms: list[Form]
    optional: bool
    """Whether it may stay plain. That of a linear layer or a convolution is refused instead."""
    read: bool = False
    """Whether anything other than a product needs the values of an optional one."""


@dataclasses.dataclass
class Outcome:
    """What happened in one run."""

    run: Run
    multiplied: set[SealedTensor] = dataclasses.field(default_factory=set)
    refusals: dict[SealedTensor, UnsupportedError] = dataclasses.field(default_factory=dict)
    called: set[str] = dataclasses.field(default_factory=set)
    guessed: set[SealedTensor] = dataclasses.field(default_factory=set)
    """Those whose views took an unknown size or factor, and so may differ in a real call."""
    indexed: set[SealedTensor] = dataclasses.field(default_factory=set)
    """Those that took an unknown index, which is tried as a number and as a tensor."""


def _sources(value: object) -> list[SealedTensor]:
    return [s for weight in sealed_in(value) for s in weight.sources if isinstance(s, SealedTensor)]


def _has_unknown(value: object) -> bool:
    return any(isinstance(leaf, Unknown) for leaf in leaves(value))


def _sizes(sizes: list[Any], weight: SealedWeight) -> list[int]:
    """A reshape's sizes. One that is unknown follows from the rest, and a last one is kept."""
    free = sum(isinstance(size, Unknown) or size == -1 for size in sizes)
    if free > 1 and isinstance(sizes[-1], Unknown) and weight.dim() > 1:
        sizes[-1] = weight.shape[-1]
    return [-1 if isinstance(size, Unknown) else size for size in sizes]


class Probe(SealedWeight):
    """A weight with no layers behind it. The tracer notes what is done with it."""

    @classmethod
    def _perform(cls, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tracer = _tracer.get(None)  # there is none yet while the probe is made a parameter
        return dispatch(func, args, kwargs) if tracer is None else tracer.call(func, args, kwargs)


@contract.register
def _contract(
    weight: Probe, x: Tensor, bias: Tensor | None = None, *, batch: int = 0, summed: int = 1
) -> Any:
    if has_sealed(x, bias):
        return NotImplemented
    return _tracer.get().product(weight, batch, summed, apart=False)


@matmul.register
def _matmul(weight: Probe, x: Tensor, *, by_columns: bool) -> Any:
    return contract(weight, x, batch=max(weight.dim() - 2, 0))


@grouped_matmul.register
def _grouped_matmul(experts: Probe, x: Tensor, ends: Tensor, dtype: Any) -> Any:
    return _tracer.get().product(experts, 1, 1, apart=True)


@convolution.register
def _convolution(weight: Probe, x: Tensor, bias: Tensor | None, asked: ConvGeometry) -> Any:
    return _tracer.get().convolution(weight, asked)


class Tracer:
    """Gets each operation on a `Probe` or an `Unknown`, and learns the weights' uses from them."""

    outcome: Outcome

    def __init__(self, weights: Mapping[SealedTensor, Weight]) -> None:
        self.weights = weights

    def escapes(self, value: object) -> None:
        """There is no telling what becomes of the weights in `value`."""
        for source in _sources(value):
            if self.weights[source].optional:
                self.weights[source].read = True

    def call(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        unknown, name = self.outcome.run.unknown, name_of(func)
        args, kwargs = mapped((tuple(args), kwargs), self._plain_if_read)
        if not (sources := _sources((args, kwargs))):
            return unknown if _has_unknown((args, kwargs)) else func(*args, **kwargs)
        if name == "method":  # one of an unknown object's, which is no tensor
            self.escapes((args, kwargs))
            return unknown
        args, kwargs = by_position(name, args, kwargs)
        if name in CASTS and isinstance(args[0], Unknown):
            return unknown
        try:
            guessed_args, guessed_kwargs = self._guessed(name, args, kwargs)
            return dispatch(func, guessed_args, guessed_kwargs)
        except Exception as error:
            handled = is_handled(name)
            if handled and self.outcome.indexed.intersection(sources):
                raise
            refused = isinstance(error, UnsupportedError)
            if self._give_up(name, (args, kwargs), sources, refused=refused):
                return self.call(func, args, kwargs)
            unsure = self.outcome.guessed.intersection(sources) or (
                name in JOINS and _has_unknown(args)
            )
            if isinstance(error, UnsupportedError) and not (handled and unsure):
                self.outcome.refusals.setdefault(sources[0], error)
            return unknown

    def _give_up(
        self, name: str, operands: Any, sources: list[SealedTensor], *, refused: bool
    ) -> bool:
        """Leave plain the smallest optional weight, such as a bias, or all if none is an input."""
        weights = (self.weights[source] for source in sources)
        optional = [w for w in weights if w.optional and not w.read and (refused or not w.forms)]
        optional.sort(key=lambda weight: weight.values.numel())
        tensors = (leaf for leaf in leaves(operands) if isinstance(leaf, Tensor))
        constant = name not in SCALINGS and all(isinstance(t, SealedWeight) for t in tensors)
        for weight in optional if constant else optional[:1]:
            weight.read = True
        return bool(optional)

    def _plain_if_read(self, value: Any) -> Any:
        if not isinstance(value, SealedWeight):
            return value
        if not all(self.weights[source].read for source in _sources(value)):
            return value
        if self.outcome.guessed.intersection(_sources(value)):
            return self.outcome.run.unknown
        parts = (
            self.weights[s].values if isinstance(s, SealedTensor) else s for s in value.sources
        )
        flat = torch.cat([part.detach().flatten() for part in parts]).to(value.dtype)
        plain = flat.view(value.shape) if value.places is None else flat[sum(value.places)]
        return plain if value.factor is None else plain * value.factor

    def _guessed(self, name: str, args: Any, kwargs: Any) -> Any:
        """The arguments, with something plausible for each unknown that is not an input."""
        weight, outcome = next(sealed_in((args, kwargs))), self.outcome
        sources = _sources(weight)
        if name in ("sum", "mean") and outcome.guessed.intersection(sources):
            axes = [axis for axis in leaves((args[1:2], kwargs.get("dim"))) if axis is not None]
            if not axes or max(axes) >= 0:
                raise IndexError("the input's rank is unknown")
        if not _has_unknown((args, kwargs)):
            return args, kwargs
        if name in JOINS:
            raise UnsupportedError("a weight is joined with an input")
        if name in CASTS:
            return (weight, weight.dtype), {}
        if name.startswith("conv"):
            sizes = {k: v for k, v in kwargs.items() if k not in ("input", "weight", "bias")}
            if _has_unknown((args[6:7], sizes.get("groups"))):  # as many as the input has channels
                args, sizes = args[:6], sizes | {"groups": len(weight)}
            rest, sizes = mapped((args[3:], sizes), lambda v: 1 if isinstance(v, Unknown) else v)
            return (*args[:3], *rest), kwargs | sizes
        if name in SCALINGS:
            outcome.guessed.update(sources)
            factor = torch.empty(weight.shape, dtype=weight.dtype, device="cpu")
            return mapped((args, kwargs), lambda v: factor if isinstance(v, Unknown) else v)
        if name not in MOVES or args[0] is not weight:
            return args, kwargs
        outcome.guessed.update(sources)
        if name in ("view", "reshape"):
            return (weight, _sizes(list(leaves((args[1:], kwargs))), weight)), {}

        def guess(value: Any) -> Any:
            if isinstance(value, slice) and _has_unknown(value):
                return slice(None)
            if not isinstance(value, Unknown):
                return value
            if name not in ("__getitem__", "index", "index_select"):
                return 1
            outcome.indexed.update(sources)
            return outcome.run.choose(sources[0], (0, torch.zeros(1, dtype=torch.int64)))

        return mapped((args, kwargs), guess)

    def product(self, weight: SealedWeight, batch: int, summed: int, *, apart: bool) -> Any:
        """A product that keeps the first `batch` axes of `weight` and sums over the last `summed`.

        With `apart`, each input meets only some entries of the batch, as with experts.
        """
        if weight.factor is not None and split_factor(weight, batch, summed) is None:
            return NotImplemented
        for source, grid in by_source(weight, Grid.of(weight, batch, summed)):
            if isinstance(source, SealedTensor):
                forms = self.weights[source].forms
                if not fewest_tiles(forms, grid):
                    form = form_for(source.shape, grid, apart=apart)
                    looked_up = source in self.outcome.indexed and len(grid.axes[1]) == 1
                    if form is None or form.count > _MOST_LAYERS or looked_up:
                        return NotImplemented
                    forms.append(form)
                self.outcome.multiplied.add(source)
        return self.outcome.run.unknown

    def convolution(self, weight: SealedWeight, geometry: ConvGeometry) -> Any:
        if block_of(weight) is None:
            if geometry.transposed:
                return NotImplemented
            return self.product(by_group(weight, geometry), 1, geometry.dims + 1, apart=False)
        source, forms = weight.source, self.weights[weight.source].forms
        if not any(
            f.is_in_order and differs_in_padding_at_most(f.geometry, geometry) for f in forms
        ):
            forms.append(Form.in_order(source.shape, geometry))
        self.outcome.multiplied.add(source)
        return self.outcome.run.unknown


class Findings(NamedTuple):
    sites: list[Site]
    refusals: dict[str, UnsupportedError]
    """By a site's name: what every call of the model would raise, were that site encrypted."""


def trace(model: nn.Module, sites: Sequence[Site], named: Iterable[str] = ()) -> Findings:
    """`sites`, with the other forms in which they are used, and the bare parameters in products.

    Buffers count as parameters if they are `named`.
    """
    bare = [s for s in bare_sites(model, sites, named) if not _runs_torch_code(s.module(model))]
    code = CallGraph(model)
    wanted = {site.attribute for site in (*sites, *bare)}
    wanted |= {s.paths[0].rpartition(".")[2] for s in bare if not _has_code(s.module(model))}
    owners = {site.paths[0] for site in bare}
    names = {
        path: code.names([module.forward])
        for path, module in model.named_modules()
        if _has_code(module)
    }
    watched = [path for path in names if path in owners or names[path] & wanted]
    if not watched:
        return Findings(with_second_names(model, sites, code, used=()), {})

    hooked = code.names(hooks_of(model))
    followed = set().union(*(names[path] for path in watched))
    bare = [
        site
        for site in bare
        if site.attribute not in hooked and not _has_other_readers(site, model, followed)
    ]
    scratch = _Scratch(model, [*sites, *bare])
    with scratch.active():
        outcomes = {path: scratch.outcomes(path) for path in watched}
        refusals = {}
        for path, ended in outcomes.items():
            for source, error in _always_refused(ended).items():
                if scratch.is_needed(path):
                    refusals[source.name] = error
    multiplied = {s.name for ended in outcomes.values() for o in ended for s in o.multiplied}
    lost = [path for path, ended in outcomes.items() if not ended]

    def is_understood(site: Site) -> bool:
        """Whether all the code that may read a bare parameter was followed to its end."""
        rare = site.attribute != "weight"
        unseen = (
            path == site.paths[0]
            or (rare and site.attribute in names[path] and _holds(path, site.paths[0]))
            for path in lost
        )
        return site.name in multiplied and not any(unseen)

    weights = {source.name: weight for source, weight in scratch.tracer.weights.items()}
    _share_among_siblings(model, bare, weights, multiplied)
    found = []
    for site in (*sites, *filter(is_understood, bare)):
        if (weight := weights.get(site.name)) is None:
            found.append(site)
        elif not weight.read:
            found.append(with_forms(site, weight.forms[1:] if site.usual else weight.forms))
    read = {name for name, weight in weights.items() if weight.read}
    used = [site for site in bare if site.name in multiplied or site.name in read]
    found = with_second_names(model, found, code, used)
    order = {path: index for index, (path, _) in enumerate(model.named_modules())}
    return Findings(sorted(found, key=lambda site: order[site.paths[0]]), refusals)


def _always_refused(outcomes: Sequence[Outcome]) -> dict[SealedTensor, UnsupportedError]:
    if not outcomes:
        return {}
    return {
        source: error
        for source, error in outcomes[0].refusals.items()
        if all(source in outcome.refusals for outcome in outcomes)
    }


def _has_other_readers(site: Site, model: nn.Module, followed: set[str]) -> bool:
    """Whether a method that no `forward` calls, such as a `decode`, may need the values."""
    return any(
        site.attribute in code.co_names
        for name, function in other_methods(type(site.module(model)))
        if name not in followed and not is_library_code(function)
        for code in codes_in(function.__code__)
    )


def _share_among_siblings(
    model: nn.Module, bare: Sequence[Site], weights: Mapping[str, Weight], multiplied: set[str]
) -> None:
    """An unknown index picks one entry of a `ParameterList`. In a real call it may pick any."""
    known: dict[object, list[Form]] = {}
    listed = [s for s in bare if isinstance(s.module(model), nn.ParameterList)]
    for site in sorted(listed, key=lambda site: site.name not in multiplied):
        weight = weights[site.name]
        if site.name in multiplied:
            known[site.paths, weight.values.shape] = weight.forms
        elif forms := known.get((site.paths, weight.values.shape)):
            weight.forms = forms
            multiplied.add(site.name)


def _holds(outer: str, inner: str) -> bool:
    return not outer or f"{inner}.".startswith(f"{outer}.")


def _has_code(module: nn.Module) -> bool:
    """Whether its `forward` is not one of torch's own, whose uses of weights are known."""
    if isinstance(module, torch.jit.ScriptModule):
        return False
    home = getattr(type(module).forward, "__module__", None) or ""
    return "forward" in vars(module) or not home.startswith(("torch.nn.", "torch.ao.", "torch._"))


def _runs_torch_code(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return True
    return not _has_code(module) and type(module).forward is not nn.Module.forward


class _Scratch:
    """A copy of a model that may be spoilt. Its weights have no values, and it has no hooks."""

    def __init__(self, model: nn.Module, sites: Sequence[Site]) -> None:
        # A site's tensor is replaced below, so a copy of its values would be a waste.
        own = (site.module(model)._parameters.get(site.attribute) for site in sites)
        shared = {id(t): nn.Parameter(t.detach()) for t in own if is_ordinary(t)}
        self._model = replicate(model, shared)
        weights: dict[SealedTensor, Weight] = {}
        with replacing_tensors(self._model):
            for site in sites:
                fix_derived_weights(module := site.module(self._model))
                try:
                    values, forms = site.weight(self._model), site.forms(self._model)
                except (UnsupportedError, ValueError):  # raised again, if the site is chosen
                    continue
                source = SealedTensor(site.name, tuple(values.shape), {})
                weights[source] = Weight(values, forms, site.optional)
                probe = Probe((source,), values.dtype, torch.device("cpu"))
                setattr(module, site.attribute, nn.Parameter(probe, False))
        borrowed = set(map(id, shared.values()))
        for tensor in held_tensors(self._model):
            if id(tensor) in borrowed:  # tied to a site, and so still in the original's memory
                tensor.data = tensor.data.clone()
        self.tracer = Tracer(weights)
        self._forwards: dict[str, Callable[..., Any]] = {}
        self._known: dict[str, list[Outcome]] = {}
        self._coded = {path for path, module in self._model.named_modules() if _has_code(module)}
        for path, module in self._model.named_modules():
            self._forwards[path] = module.forward
            vars(module)["forward"] = functools.partial(self._called, path)
            module._forward_pre_hooks.clear()
            module._forward_hooks.clear()

    def _called(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        self.tracer.outcome.called.add(path)
        # A child that is handed weights, or layers that have them, is followed into.
        handed = [list(m.parameters()) for m in leaves((args, kwargs)) if isinstance(m, nn.Module)]
        if path in self._coded and has_sealed(args, kwargs, handed):
            return self._forwards[path](*args, **kwargs)
        self.tracer.escapes((args, kwargs))
        return self.tracer.outcome.run.unknown

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Whatever the model says about its stand-ins is of no use to anyone."""
        token, level = _tracer.set(self.tracer), logging.root.manager.disable
        logging.disable()
        quiet = warnings.catch_warnings(action="ignore")
        mute = contextlib.redirect_stdout(io.StringIO())
        try:
            with quiet, mute, torch.random.fork_rng([]), torch.no_grad():
                yield
        finally:
            _tracer.reset(token)
            logging.disable(level)

    def outcomes(self, path: str) -> list[Outcome]:
        """Those of the runs of a module's `forward` that got to the end."""
        if path not in self._known:
            self._known[path] = []
            for every in (True, False):
                explore(functools.partial(self._attempt, path, every))
        return self._known[path]

    def _attempt(self, path: str, every: bool, run: Run) -> bool:
        outcome = self.tracer.outcome = Outcome(run)
        module, weights = self._model.get_submodule(path), self.tracer.weights
        counts = {source: len(weight.forms) for source, weight in weights.items()}
        before = dict(vars(module))
        try:
            result = run.call(self._forwards[path], every)
        except Exception:  # the model's own check, or a guess that it does not bear
            for source in outcome.guessed:
                del weights[source].forms[counts[source] :]
            return False
        kept = [value for name, value in vars(module).items() if value is not before.get(name)]
        self.tracer.escapes((result, kept))
        self._known[path].append(outcome)
        return True

    def is_needed(self, path: str) -> bool:
        """False if a module that holds this one can be seen to run without calling it."""
        holders = [outer for outer in self._coded if outer != path and _holds(outer, path)]
        return all(
            any(_holds(called, path) for called in outcome.called)
            for outer in holders
            for outcome in self.outcomes(outer)
        )
