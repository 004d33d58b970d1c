"""`Einsum` with constants, against numpy."""

import numpy as np
import pytest

import pcmm_torch as pcmm
from tests.onnx.models import client_holds, normal, parse


def einsum(equation, *shapes, kind="float"):
    """A model and its operands. Those whose shapes are lists are constants."""
    arrays = {f"a{i}": normal(*shape) + i for i, shape in enumerate(shapes)}
    if kind != "float":
        arrays = {name: np.int64(array * 50) for name, array in arrays.items()}
    weights = {n: arrays[n] for n, s in zip(arrays, shapes, strict=True) if isinstance(s, list)}
    inputs = ", ".join(f"{kind}[] {name}" for name in arrays if name not in weights)
    node = f'[e] y = Einsum<equation = "{equation}">({", ".join(arrays)})'
    model = parse(f"({inputs}) => ({kind}[] y) {{ {node} }}", **weights)
    variables = [array for name, array in arrays.items() if name not in weights]
    return model, variables, [np.asarray(np.einsum(equation, *arrays.values()))]


@pytest.mark.parametrize(
    ("equation", "shapes", "layers"),
    [
        ("bi,io->bo", [(2, 3), [3, 4]], [(4, 3)]),
        ("oi, bi", [[4, 3], (2, 3)], [(4, 3)]),
        ("i,i", [(3,), [3]], [(1, 3)]),
        ("bsd,dhk->bhsk", [(2, 3, 4), [4, 2, 3]], [(6, 4)]),
        ("bhsk,hkd->bsd", [(2, 2, 3, 4), [2, 4, 5]], [(5, 8)]),
        ("bhwc,hkc->bhwk", [(2, 3, 2, 4), [3, 5, 4]], [(5, 4)] * 3),
        ("...i,Oi->...O", [(2, 1, 3), [4, 3]], [(4, 3)]),
        ("...ij,...jk", [(5, 2, 3, 4), [2, 4, 3]], [(3, 4)] * 2),
        ("i...,io->o...", [(3, 2, 2), [3, 4]], [(4, 3)]),
        ("bii,io->bo", [(2, 3, 3), [3, 4]], [(4, 3)]),
        ("bi,iio->bo", [(2, 3), [3, 3, 4]], [(4, 3)]),
        ("bix,ioy->ob", [(2, 3, 2), [3, 4, 5]], [(4, 3)]),
        ("hbi,hio->hbo", [(3, 2, 4), [1, 4, 5]], [(5, 4)]),
        ("hbi,hio->hbo", [(1, 2, 4), [3, 4, 5]], [(5, 4)] * 3),
        ("bi,oij,bj->bo", [(2, 3), [4, 3, 5], (2, 5)], [(20, 3)]),
        ("bi,ir,ro->bo", [(2, 3), [3, 2], [2, 4]], [(4, 3)]),
        ("bi,io->bo", [(0, 3), [3, 4]], [(4, 3)]),
    ],
)
def test_any_sum_over_a_constant_is_a_layer(simulated, equation, shapes, layers):
    model, inputs, expected = einsum(equation, *shapes)
    report = pcmm.summary(simulated(model, *inputs, expected=expected))
    assert [layer.weight_shape for layer in report.layers] == layers
    assert not report.plain


def test_it_runs_encrypted_and_integers_are_exact(check, bundle):
    model, inputs, expected = einsum("bsi,oi->sob", (2, 2, 3), [4, 3])
    check(model, *inputs, expected=expected)
    assert not client_holds(bundle, model.graph.initializer[0])
    model, inputs, expected = einsum("bi,ir,ro->bo", (2, 3), [3, 2], [2, 4], kind="int64")
    check(model, *inputs, expected=expected)


def test_a_constant_that_only_scales_is_no_layer(bundle):
    with pytest.raises(ValueError, match=r"nothing to encrypt: the Einsum node 'e' scales"):
        pcmm.export(einsum("bi,i->bi", (2, 3), [3])[0], bundle)
