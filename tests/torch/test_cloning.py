"""Nothing in a converted or loaded model still reaches the model that it was made from."""

import collections
import dataclasses
import functools
import gc
import types
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pcmm_torch as pcmm


@dataclasses.dataclass(slots=True)
class Wrapper:
    inner: object

    def __call__(self, x):
        return self.inner(x)


def through_a_global(layer):
    scope = {"original": layer.forward}
    return eval("lambda x: original(x)", scope)


def calling(function, fetch=lambda held: held):
    return lambda x: fetch(function)(x)


def by_class(module, x):
    return type(module).forward(module, x)


def recursive(original):
    def forward(x, depth=2, *, last=original):
        return forward(x, depth - 1) if depth else last(x)

    return forward


WRAPPERS = {
    "partial of a closure": lambda m: functools.partial(calling(m.forward)),
    "closure over a partial": lambda m: calling(functools.partial(by_class, m)),
    "method of a closure": lambda m: types.MethodType(lambda _, x, f=m.forward: f(x), m),
    "weak reference": lambda m: calling(weakref.ref(m), lambda r: functools.partial(by_class, r())),
    "weak method": lambda m: calling(weakref.WeakMethod(m.forward), lambda r: r()),
    "proxy": lambda m: functools.partial(nn.Linear.forward, weakref.proxy(m)),
    "weak mapping": lambda m: lambda x, d=weakref.WeakValueDictionary(a=m): by_class(d["a"], x),
    "containers": lambda m: calling({"a": [(m.forward,)]}, lambda held: held["a"][0][0]),
    "deque": lambda m: calling(collections.deque([m.forward]).__getitem__, lambda get: get(0)),
    "object": lambda m: calling(Wrapper(m.forward)),
    "decorator": lambda m: torch.no_grad()(m.forward),
    "global": through_a_global,
    "recursion": lambda m: recursive(m.forward),
    "tensors": lambda m: lambda x, w=m.weight, b=m.bias: F.linear(x, w, b),
    "list of tensors": lambda m: functools.partial(
        lambda p, x: F.linear(x, *p), [m.weight, m.bias]
    ),
}


def wrapped(wrap):
    layer = nn.Linear(4, 2)
    layer.forward = wrap(layer)
    return nn.Sequential(layer)


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapped_layer_is_encrypted_and_loads_the_bundles_weights(wrap, check, round_trip):
    x = torch.randn(3, 4)
    assert check(wrapped(wrap), x) == ["0"]
    round_trip(lambda: wrapped(wrap), x)


def test_the_original_can_be_freed():
    model = wrapped(WRAPPERS["partial of a closure"])
    private, original = pcmm.convert(model), weakref.ref(model[0])
    del model
    gc.collect()
    assert original() is None
    assert private(torch.ones(4)).shape == (2,)


def test_a_global_with_no_weights_may_be_shared(check):
    table, activation = torch.randn(4), nn.ReLU()

    class Shares(nn.Linear):
        def forward(self, x):
            return activation(super().forward(x + table))

    model = Shares(4, 2)
    model.table, model.activation = table, activation
    assert check(model, torch.randn(4)) == ["model"]


def of_its_own_class(layer):
    original = layer.forward
    layer.__class__ = type("Patched", (nn.Linear,), {"forward": lambda self, x: original(x)})
    return layer.forward


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda m: functools.lru_cache(m.forward), "module '0' holds a _lru_cache_wrapper"),
        (
            lambda m: functools.partial(F.linear, weight=m.weight.detach()),
            "view of the weight of layer '0'",
        ),
        (of_its_own_class, r"Patched\.forward reaches the original"),
    ],
)
def test_a_reference_that_cannot_be_redirected_is_refused(wrap, message):
    with pytest.raises(pcmm.UnsupportedError, match=message):
        pcmm.convert(wrapped(wrap))


class Unregistered(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = [nn.Linear(4, 4)], nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.hidden[0](x))


def test_a_skeleton_does_not_bring_its_own_unregistered_weights(tmp_path):
    model, x = Unregistered(), torch.randn(4)
    pcmm.export(private := pcmm.convert(model), tmp_path / "b")
    assert torch.equal(pcmm.load(tmp_path / "b", model=model)(x), private(x))
    with pytest.raises(ValueError, match=r"not registered.*ModuleList"):
        pcmm.load(tmp_path / "b", model=Unregistered())
