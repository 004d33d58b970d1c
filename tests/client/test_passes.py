"""The warning for a model whose requests depend on its input."""

import pytest
import torch
from torch import nn

import pcmm_torch as pcmm


class Branches(nn.Module):
    def __init__(self, route):
        super().__init__()
        self.a, self.b, self.route = nn.Linear(2, 2), nn.Linear(2, 2), route

    def forward(self, x, *args, **kwargs):
        return self.route(self, x, *args, **kwargs)


def experts(model, x):
    return torch.cat([model.a(x[x[:, 0] > 0]), model.b(x[x[:, 0] <= 0])])


def early_exit(model, x):
    y = model.a(x)
    return y if x.sum() > 0 else model.b(y)


def rows(*signs):
    return torch.tensor(signs).float()[:, None].expand(-1, 2)


@pytest.mark.parametrize("simulate", [False, True])
@pytest.mark.parametrize(
    ("route", "first", "second"),
    [
        (experts, rows(1, 1, -1), rows(1, -1, -1)),
        (experts, rows(1), rows(-1)),
        (early_exit, rows(1), rows(-1, -1)),
    ],
)
def test_a_path_that_depends_on_values_warns_once(route, first, second, simulate):
    private = pcmm.convert(Branches(route), simulate=simulate)
    private(first)
    private(2 * first)
    with pytest.warns(pcmm.PrivacyWarning, match="The server sees that path") as caught:
        [private(x) for x in (second, first, second)]
    assert len(caught) == 1


class Cache:
    keys = None


def steps(model, x, cache=None, *, deep=False):
    if cache is not None and cache.keys is None:
        cache.keys = model.b(x)
    for _ in x:
        x = model.a(x)
    return model.b(x) if deep else x


def test_sizes_switches_caches_and_failures_are_no_cause_for_a_warning(recwarn):
    private, cache = pcmm.convert(Branches(steps)), Cache()
    for x in (rows(1), rows(-1), rows(1, 1, -1)):
        private(x)
        private(x, deep=True)
        private(x, cache)
    with pytest.raises(TypeError):
        private(rows(1).long())
    assert not recwarn.list
