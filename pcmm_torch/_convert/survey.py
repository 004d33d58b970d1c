"""Learns, with no input, which tensors a model multiplies by, and along which axes.

A module whose own code names a weight has its `forward` run on a scratch copy, with a stand-in for
each input and with its children's calls left out. A wrong guess here cannot give a wrong number:
a real call is matched against the layers anew, and is refused if they do not fit.
"""

import contextlib
import functools
import io
import logging
import re
import types
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .._errors import UnsupportedError
from .forms import Form, Source
from .references import captured, codes_in, is_library_code
from .replica import fix_derived_weights, held_tensors, replacing_tensors, replicate
from .sealed import SealedWeight, sealed_in, surveyor
from .sites import Site, bare_sites, is_ordinary, with_forms
from .unknown import Run, explore
from .uses import Outcome, Uses, Weight

_NOT_FOR_INFERENCE = re.compile("forward|init|reset|load|state|repr|loss|^from_|^__")


class Findings(NamedTuple):
    sites: list[Site]
    refusals: dict[str, UnsupportedError]
    """By a site's name: what every call of the model would raise, were that site encrypted."""


def survey(model: nn.Module, sites: Sequence[Site], named: Iterable[str] = ()) -> Findings:
    """`sites`, with the other forms in which they are used, and the bare parameters in products.

    Buffers count as parameters if they are `named`.
    """
    bare = [s for s in bare_sites(model, sites, named) if not _runs_torch_code(s.module(model))]
    code = _Code(model)
    wanted = {site.attribute for site in (*sites, *bare)}
    wanted |= {s.paths[0].rpartition(".")[2] for s in bare if not _has_code(s.module(model))}
    owners = {site.paths[0] for site in bare}
    names = {
        path: code.names(module.forward)
        for path, module in model.named_modules()
        if _has_code(module)
    }
    watched = [path for path in names if path in owners or names[path] & wanted]
    if not watched:
        return Findings(list(sites), {})

    hooked = set().union(*map(code.names, _hooks(model)))
    followed = set().union(*(names[path] for path in watched))
    bare = [
        site
        for site in bare
        if site.attribute not in hooked and not _has_other_readers(site, model, followed)
    ]
    scratch = _Scratch(model, [*sites, *bare])
    with scratch.active():
        outcomes = {path: scratch.outcomes(path) for path in watched}
        refusals = {
            source.name: error
            for path, ended in outcomes.items()
            for source, error in (ended[0].refusals.items() if ended else ())
            if all(source in outcome.refusals for outcome in ended) and scratch.is_needed(path)
        }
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

    weights = {source.name: weight for source, weight in scratch.uses.weights.items()}
    _share_among_siblings(model, bare, weights, multiplied)
    found = []
    for site in (*sites, *filter(is_understood, bare)):
        if (weight := weights.get(site.name)) is None:
            found.append(site)
        elif not weight.read:
            found.append(with_forms(site, weight.forms[bool(site.usual) :]))
    order = {path: index for index, (path, _) in enumerate(model.named_modules())}
    return Findings(sorted(found, key=lambda site: order[site.paths[0]]), refusals)


def _has_other_readers(site: Site, model: nn.Module, followed: set[str]) -> bool:
    """Whether a method that no `forward` calls, such as a `decode`, may need the values."""
    kinds = type(site.module(model)).__mro__
    return any(
        site.attribute in code.co_names
        for kind in kinds[: kinds.index(nn.Module)]
        for name, method in vars(kind).items()
        if name not in followed and not _NOT_FOR_INFERENCE.search(name)
        for function in _functions(method)
        if not is_library_code(function)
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


def _hooks(model: nn.Module) -> Iterable[Any]:
    for module in model.modules():
        yield from (*module._forward_pre_hooks.values(), *module._forward_hooks.values())


class _Code:
    """The names that a function may read, with those of the functions and methods that it names."""

    def __init__(self, model: nn.Module) -> None:
        self._methods: defaultdict[str, list[Any]] = defaultdict(list)
        kinds = {kind for module in model.modules() for kind in type(module).__mro__}
        for holder in (*kinds - {nn.Module, object}, *model.modules()):
            for name, value in vars(holder).items():
                if name not in ("forward", "__init__") and _functions(value):
                    self._methods[name].append(value)
        self._known: dict[types.FunctionType, tuple[set[str], list[Any]]] = {}

    def names(self, function: Any) -> set[str]:
        names: set[str] = set()
        stack = _functions(function)
        seen = set(stack)
        while stack:
            own, callees = self._facts(stack.pop())
            names |= own
            stack += set(callees) - seen
            seen.update(callees)
        return names

    def _facts(self, function: types.FunctionType) -> tuple[set[str], list[Any]]:
        if function not in self._known:
            codes = () if is_library_code(function) else tuple(codes_in(function.__code__))
            own = {name for code in codes for name in code.co_names}
            own |= {text for code in codes for text in code.co_consts if isinstance(text, str)}
            named = (method for name in own for method in self._methods.get(name, ()))
            outside = captured(function) if codes else [getattr(function, "__wrapped__", None)]
            self._known[function] = own, [f for v in (*named, *outside) for f in _functions(v)]
        return self._known[function]


def _functions(value: Any) -> list[types.FunctionType]:
    kind = type(value)
    if kind in (types.MethodType, staticmethod, classmethod):
        return _functions(value.__func__)
    if kind is functools.partial:
        return [f for part in (value.func, *value.args) for f in _functions(part)]
    if kind is property:
        return _functions(value.fget)
    return [value] if kind is types.FunctionType else []


class _Scratch:
    """A copy of a model that may be spoilt. Its weights have no values, and it has no hooks."""

    def __init__(self, model: nn.Module, sites: Sequence[Site]) -> None:
        # A site's tensor is replaced below, so a copy of its values would be a waste.
        own = (site.module(model)._parameters.get(site.attribute) for site in sites)
        shared = {id(t): nn.Parameter(t.detach()) for t in own if is_ordinary(t)}
        self._model = replicate(model, shared)
        weights: dict[Source, Weight] = {}
        with replacing_tensors(self._model):
            for site in sites:
                fix_derived_weights(module := site.module(self._model))
                try:
                    values, forms = site.weight(self._model), site.forms(self._model)
                except (UnsupportedError, ValueError):  # raised again, if the site is chosen
                    continue
                source = Source(site.name, tuple(values.shape), {})
                weights[source] = Weight(values, forms, site.optional)
                probe = SealedWeight((source,), values.dtype, torch.device("cpu"))
                setattr(module, site.attribute, nn.Parameter(probe, False))
        twins = set(map(id, shared.values()))
        for tensor in held_tensors(self._model):
            if id(tensor) in twins:  # tied to a site, and so still in the original's memory
                tensor.data = tensor.data.clone()
        self.uses = Uses(weights)
        self._forwards: dict[str, Callable[..., Any]] = {}
        self._known: dict[str, list[Outcome]] = {}
        self._coded = {path for path, module in self._model.named_modules() if _has_code(module)}
        for path, module in self._model.named_modules():
            self._forwards[path] = module.forward
            vars(module)["forward"] = functools.partial(self._called, path)
            module._forward_pre_hooks.clear()
            module._forward_hooks.clear()

    def _called(self, path: str, /, *args: Any, **kwargs: Any) -> Any:
        self.uses.outcome.called.add(path)
        if path in self._coded and any(True for _ in sealed_in((args, kwargs))):
            return self._forwards[path](*args, **kwargs)
        self.uses.escapes((args, kwargs))
        return self.uses.outcome.run.unknown

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Whatever the model says about its stand-ins is of no use to anyone."""
        token, level = surveyor.set(self.uses), logging.root.manager.disable
        logging.disable()
        quiet = warnings.catch_warnings(action="ignore")
        mute = contextlib.redirect_stdout(io.StringIO())
        try:
            with quiet, mute, torch.random.fork_rng([]), torch.no_grad():
                yield
        finally:
            surveyor.reset(token)
            logging.disable(level)

    def outcomes(self, path: str) -> list[Outcome]:
        """Those of the runs of a module's `forward` that got to the end."""
        if path not in self._known:
            self._known[path] = []
            for every in (True, False):
                explore(functools.partial(self._attempt, path, every))
        return self._known[path]

    def _attempt(self, path: str, every: bool, run: Run) -> bool:
        outcome = self.uses.outcome = Outcome(run)
        module, weights = self._model.get_submodule(path), self.uses.weights
        counts = {source: len(weight.forms) for source, weight in weights.items()}
        before = dict(vars(module))
        try:
            result = run.call(self._forwards[path], every)
        except Exception:  # the model's own check, or a guess that it does not bear
            for source in outcome.guessed:
                del weights[source].forms[counts[source] :]
            return False
        kept = [value for name, value in vars(module).items() if value is not before.get(name)]
        self.uses.escapes((result, kept))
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
