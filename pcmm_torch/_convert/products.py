"""torch's matrix products, for when one operand is a sealed weight."""

import string
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from .contraction import contract
from .sealed import SealedWeight, handles, surveyor
from .views import unrepeated


@handles("linear")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not isinstance(weight, SealedWeight) or SealedWeight in (type(input), type(bias)):
        return NotImplemented
    if weight.dim() > 2:
        return NotImplemented
    if bias is None or surveyor.get() or (weight.dim() == 2 and bias.shape == weight.shape[:1]):
        return contract(input, weight, bias)
    product = contract(input, weight)
    return product if product is NotImplemented else product + bias


@handles("matmul", "__matmul__", "linalg_matmul", "mm", "mv", "bmm", "dot", "vdot")
def _matmul(input: Any, other: Any = None, **named: Any) -> Any:
    other = named.pop("mat2", named.pop("vec", named.pop("tensor", other)))
    if any(value is not None for value in named.values()):
        return NotImplemented
    if isinstance(other, SealedWeight):
        return _rows_times(input, other.mT if other.dim() > 1 else other)
    if surveyor.get() or other.dim() == 1:
        return _rows_times(other, input)
    product = _rows_times(other.mT, input)
    return product if product is NotImplemented or input.dim() == 1 else product.mT.contiguous()


@handles("__rmatmul__")
def _reflected_matmul(other: Any, input: Any) -> Any:
    return _matmul(input, other)


def _rows_times(x: Tensor, weight: Any) -> Any:
    """`x @ weight.mT`."""
    batch = max(weight.dim() - 2, 0)
    if not batch or surveyor.get() or isinstance(x, SealedWeight):
        return contract(x, weight, batch=batch)
    rows = x.reshape((1,) * (weight.dim() - x.dim()) + x.shape)
    extra = rows.dim() - weight.dim()
    own, front = tuple(range(extra, extra + batch)), tuple(range(batch))
    product = contract(rows.movedim(own, front), weight, batch=batch)
    if product is NotImplemented:
        return product
    return product.movedim(front, own).contiguous() if x.dim() > 1 else product.squeeze(-2)


@handles("addmm", "addmv", "baddbmm")
def _addmm(
    input: Tensor, mat1: Any, mat2: Any, *, beta: float = 1, alpha: float = 1, out: None = None
) -> Any:
    if isinstance(input, SealedWeight):
        return NotImplemented
    if isinstance(mat2, SealedWeight) and mat2.dim() == 2 and beta == alpha == 1:
        return linear(mat1, mat2.t(), input)
    product = _matmul(mat1, mat2)
    if product is NotImplemented:
        return product
    return alpha * product + beta * input if beta else alpha * product


@handles("_grouped_mm", "grouped_mm", "grouped_mm_fallback")
def _experts(
    mat_a: Tensor, mat_b: Any, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """The rows of `mat_a` up to each of `offs` are for one expert. One with none is not asked."""
    if isinstance(mat_a, SealedWeight) or offs is None or bias is not None or mat_b.dim() != 3:
        return NotImplemented
    if (survey := surveyor.get()) is not None:
        return survey.product(mat_b.mT, 1, 1, apart=True)
    y = mat_a.new_zeros(len(mat_a), mat_b.shape[2], dtype=out_dtype)
    for expert, (start, stop) in zip(mat_b.mT.unbind(), pairwise([0, *offs.tolist()]), strict=True):
        if start < stop:
            y[start:stop] = mat_a[start:stop] @ expert.T
    return y


@handles("bilinear")
def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if SealedWeight in map(type, (input1, input2, bias)):
        return NotImplemented
    halfway = contract(input2, weight)  # type: ignore[arg-type]
    if halfway is NotImplemented:
        return halfway
    product = (halfway @ input1.unsqueeze(-1)).squeeze(-1)
    return product if bias is None else product + bias


@handles("inner")
def _inner(input: Any, other: Any) -> Any:
    return _tensordot(input, other, ([-1], [-1]))


@handles("tensordot")
def _tensordot(a: Any, b: Any, dims: Any = 2, of_b: Any = None, out: None = None) -> Any:
    if isinstance(dims, int):
        dims = range(-dims, 0), range(dims)
    of_a, of_b = dims if of_b is None else (dims, of_b)
    sides = (a, list(of_a)), (b, list(of_b))
    (x, of_x), (weight, own) = sides if isinstance(b, SealedWeight) else sides[::-1]
    last = list(range(-len(own), 0))
    product = contract(x.movedim(of_x, last), weight.movedim(own, last), summed=len(own))
    if product is NotImplemented or weight is b:
        return product
    outputs = weight.dim() - len(own)
    return product.movedim(list(range(-outputs, 0)), list(range(outputs)))


@handles("einsum")
def _einsum(equation: str, *operands: Any, path: object = None) -> Any:
    """Each weight in turn meets the plain operands that share a subscript with it."""
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    given, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        once = (letter for letter in string.ascii_letters if given.count(letter) == 1)
        result = "." * ("." in given) + "".join(sorted(once))
    terms = list(zip(given.split(","), operands, strict=True))
    plain = [term for term in terms if not isinstance(term[1], SealedWeight)]
    weights = [term for term in terms if isinstance(term[1], SealedWeight)]
    while weights:
        known = {letter for letters, _ in plain for letter in letters}
        weights.sort(key=lambda term: not known & set(term[0]) - set(result))
        own, weight = weights.pop(0)
        own = own.replace(".", "") if len(own) > weight.dim() else own
        met = [term for term in plain if set(term[0]) & set(own)]
        plain = [term for term in plain if not set(term[0]) & set(own)]
        theirs = "".join(dict.fromkeys("".join(letters for letters, _ in met)))
        needed = result + "".join(letters for letters, _ in (*plain, *weights))
        batch = "".join(letter for letter in own if letter in theirs and letter in needed)
        outputs = "".join(letter for letter in own if letter not in theirs)
        summed = "".join(letter for letter in own if letter in theirs and letter not in needed)
        free = "".join(letter for letter in theirs if letter not in own and letter in needed)
        if "." in own or len(set(own)) < len(own) or not summed:
            return NotImplemented
        arranged = weight.permute([own.index(letter) for letter in batch + outputs + summed])
        x = _plain_einsum(met, batch + free + summed)
        product = contract(x, arranged, batch=len(batch), summed=len(summed))
        if product is NotImplemented:
            return product
        plain.append((batch + free + outputs, product))
    return _plain_einsum(plain, result).contiguous()


def _plain_einsum(terms: Sequence[tuple[str, Tensor]], result: str) -> Tensor:
    equation = f"{','.join(letters for letters, _ in terms)}->{result}".replace(".", "...")
    return torch.einsum(equation, *(operand for _, operand in terms))


@handles("sum")
def _sum(input: SealedWeight, dim: Any = None, keepdim: bool = False, **named: Any) -> Any:
    """`(x * weight).sum(dim)`, which is a product by another name."""
    dim, keepdim = named.pop("axis", dim), named.pop("keepdims", keepdim)
    if input.factor is None or any(value is not None for value in named.values()):
        return NotImplemented
    rank, x = input.dim(), unrepeated(input.factor)
    axes = range(rank) if dim is None else [dim] if isinstance(dim, int) else dim or range(rank)
    places = torch.broadcast_tensors(*map(unrepeated, input.terms))[0].shape
    gone = sorted(range(rank)[axis] for axis in axes)
    letters = string.ascii_letters[:rank]
    own = [axis for axis in range(rank) if places[axis] > 1]
    weight = input._altered(factor=None)[tuple(slice(None) if a in own else 0 for a in range(rank))]
    theirs = [a for a in range(rank) if x.shape[a] > 1 or a in gone or a not in own]
    x = x.expand([input.shape[a] if a in theirs else 1 for a in range(rank)])
    kept = [axis for axis in range(rank) if axis not in gone]
    spelt = ["".join(letters[axis] for axis in each) for each in (theirs, own, kept)]
    product = _einsum("{},{}->{}".format(*spelt), x.reshape([x.shape[a] for a in theirs]), weight)
    if product is NotImplemented or not keepdim:
        return product
    return product.reshape([1 if axis in gone else size for axis, size in enumerate(input.shape)])


@handles("mean")
def _mean(input: SealedWeight, *args: Any, **kwargs: Any) -> Any:
    total = _sum(input, *args, **kwargs)
    return total if total is NotImplemented else total * (total.numel() / max(input.numel(), 1))
