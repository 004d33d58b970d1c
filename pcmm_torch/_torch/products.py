"""torch's matrix products, attention and recurrent layers, for when a weight is sealed.

Each comes down to one of a few functions that dispatch on the class of the weight: `contract`,
`convolution`, `matmul` and `grouped_matmul`. A subclass may so stand in for the layers.
"""

import functools
import inspect
import string
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._client.product import rehearsal
from .contraction import contract
from .sealed import PRODUCTS, SealedWeight, handles, has_sealed
from .views import unrepeated

State = tuple[Tensor, ...]
Step = Callable[[Tensor, Tensor, State], State]
"""From the products with the input and with the state, and the state, to the next state."""

_ATTENTION = inspect.signature(F.multi_head_attention_forward)
_PROJECTIONS = {"query": "q_proj_weight", "key": "k_proj_weight", "value": "v_proj_weight"}

_product = functools.partial(handles, table=PRODUCTS)


@_product("linear")
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not isinstance(weight, SealedWeight) or weight.dim() > 2:
        return NotImplemented
    return contract(weight, input, bias)


@_product("matmul", "__matmul__", "linalg_matmul", "mm", "mv", "bmm", "dot", "vdot")
def _matmul(input: Any, other: Any, out_dtype: torch.dtype | None = None) -> Any:
    if has_sealed(input) == has_sealed(other) or out_dtype is not None:
        return NotImplemented
    if has_sealed(other):
        return matmul(other.mT if other.dim() > 1 else other, input, by_columns=False)
    return matmul(input, other, by_columns=True)


@_product("__rmatmul__")
def _reflected_matmul(other: Tensor, input: Tensor) -> Any:
    return _matmul(input, other)


@functools.singledispatch
def matmul(weight: SealedWeight, x: Tensor, *, by_columns: bool) -> Any:
    """`weight @ x` if `by_columns`, or else `x @ weight.mT`."""
    if by_columns and x.dim() > 1:
        product = matmul(weight, x.mT, by_columns=False)
        if product is NotImplemented or weight.dim() == 1:
            return product
        return product.mT.contiguous()
    if weight.dim() <= 2:
        return contract(weight, x)
    batch = weight.dim() - 2
    rows = x.reshape((1,) * (weight.dim() - x.dim()) + x.shape)
    extra = rows.dim() - weight.dim()
    own, front = tuple(range(extra, extra + batch)), tuple(range(batch))
    product = contract(weight, rows.movedim(own, front), batch=batch)
    if product is NotImplemented:
        return product
    return product.movedim(front, own).contiguous() if x.dim() > 1 else product.squeeze(-2)


@_product("addmm", "addmv", "baddbmm")
def _addmm(
    input: Tensor,
    mat1: Tensor,
    mat2: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: float = 1,
    alpha: float = 1,
) -> Any:
    if isinstance(input, SealedWeight) or out_dtype is not None:
        return NotImplemented
    if isinstance(mat2, SealedWeight) and mat2.dim() == 2 and beta == alpha == 1:
        return _linear(mat1, mat2.t(), input)
    product = _matmul(mat1, mat2)
    if product is NotImplemented:
        return product
    return alpha * product + beta * input if beta else alpha * product


@_product("_grouped_mm", "grouped_mm", "grouped_mm_fallback")
def _experts(
    mat_a: Tensor, mat_b: Any, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    if isinstance(mat_a, SealedWeight) or offs is None or bias is not None or mat_b.dim() != 3:
        return NotImplemented
    return grouped_matmul(mat_b.mT, mat_a, offs, out_dtype)


@functools.singledispatch
def grouped_matmul(experts: SealedWeight, x: Tensor, ends: Tensor, dtype: Any) -> Any:
    """The rows of `x` up to each of `ends` are for one expert. One with none is not asked."""
    y = x.new_zeros(len(x), experts.shape[1], dtype=dtype)
    for expert, (start, stop) in zip(experts.unbind(), pairwise([0, *ends.tolist()]), strict=True):
        if start < stop:
            y[start:stop] = x[start:stop] @ expert.T
    return y


@_product("bilinear")
def _bilinear(input1: Tensor, input2: Tensor, weight: Any, bias: Tensor | None = None) -> Any:
    if has_sealed(input1, input2, bias):
        return NotImplemented
    halfway = contract(weight, input2)
    if halfway is NotImplemented:
        return halfway
    product = (halfway @ input1.unsqueeze(-1)).squeeze(-1)
    return product if bias is None else product + bias


@_product("inner")
def _inner(input: Any, other: Any) -> Any:
    return _tensordot(input, other, ([-1], [-1]))


@_product("tensordot")
def _tensordot(a: Any, b: Any, *axes: Any, dims: Any = 2) -> Any:
    """ATen's operator takes each operand's `axes` apart, where torch's function takes `dims`."""
    if len(axes) == 1:
        (dims,) = axes
    elif axes:
        dims = axes
    if isinstance(dims, int):
        dims = range(-dims, 0), range(dims)
    of_a, of_b = map(list, dims)
    if has_sealed(b):
        x, of_x, weight, own = a, of_a, b, of_b
    else:
        x, of_x, weight, own = b, of_b, a, of_a
    last = list(range(-len(own), 0))
    product = contract(weight.movedim(own, last), x.movedim(of_x, last), summed=len(own))
    if product is NotImplemented or weight is b:
        return product
    outputs = weight.dim() - len(own)
    return product.movedim(list(range(-outputs, 0)), list(range(outputs)))


@_product("einsum")
def _einsum(equation: str, *operands: Any, path: object = None) -> Any:
    """Each weight in turn meets the plain operands that share a subscript with it."""
    if len(operands) == 1 and isinstance(operands[0], list | tuple):
        operands = tuple(operands[0])
    given, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        once = (letter for letter in string.ascii_letters if given.count(letter) == 1)
        result = ("." if "." in given else "") + "".join(sorted(once))
    terms = list(zip(given.split(","), operands, strict=True))
    plain = [term for term in terms if not isinstance(term[1], SealedWeight)]
    weights = [term for term in terms if isinstance(term[1], SealedWeight)]
    while weights:
        known = {letter for letters, _ in plain for letter in letters}
        summable = known - set(result)
        weights.sort(key=lambda term: summable.isdisjoint(term[0]))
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
        product = contract(arranged, x, batch=len(batch), summed=len(summed))
        if product is NotImplemented:
            return product
        plain.append((batch + free + outputs, product))
    return _plain_einsum(plain, result).contiguous()


def _plain_einsum(terms: Sequence[tuple[str, Tensor]], result: str) -> Tensor:
    equation = f"{','.join(letters for letters, _ in terms)}->{result}".replace(".", "...")
    return torch.einsum(equation, *(operand for _, operand in terms))


@_product("sum")
def _sum(input: SealedWeight, dim: Any = None, keepdim: bool = False, **named: Any) -> Any:
    """`(x * weight).sum(dim)`, which is a product by another name."""
    dim, keepdim = named.pop("axis", dim), named.pop("keepdims", keepdim)
    if input.factor is None or any(value is not None for value in named.values()):
        return NotImplemented
    rank, x = input.dim(), unrepeated(input.factor)
    axes = [dim] if isinstance(dim, int) else dim or range(rank)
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


@_product("mean")
def _mean(input: SealedWeight, *args: Any, **kwargs: Any) -> Any:
    total = _sum(input, *args, **kwargs)
    return total if total is NotImplemented else total * (total.numel() / max(input.numel(), 1))


def _identity_for(x: Tensor) -> Tensor:
    if (observer := rehearsal.get()) is not None:
        observer.count_plain(-x.numel() * x.shape[-1])  # it is no work of the model's
    return torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)


@_product("multi_head_attention_forward")
def _attention(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    return attention(SealedWeight, args, kwargs)


def attention(
    kind: type[Tensor], args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    """`F.multi_head_attention_forward`, with each weight of this `kind` passed to `F.linear`.

    torch does all the rest by its own rules, with identity matrices in those weights' places,
    which change no value.
    """
    call = _ATTENTION.bind(*args, **kwargs).arguments
    if isinstance(packed := call["in_proj_weight"], kind):
        call.update(zip(_PROJECTIONS.values(), packed.chunk(3), strict=True))
        call.update(in_proj_weight=None, use_separate_proj_weight=True)
    if any(isinstance(call.get(weight), kind) for weight in _PROJECTIONS.values()):
        bias, call["in_proj_bias"] = call["in_proj_bias"], None
        biases = [None] * 3 if bias is None else bias.chunk(3)
        for (name, weight), its_bias in zip(_PROJECTIONS.items(), biases, strict=True):
            call[name] = F.linear(call[name], call[weight], its_bias)
            call[weight] = _identity_for(call[name])
    weight, bias = call["out_proj_weight"], call["out_proj_bias"]
    if not isinstance(weight, kind):
        return F.multi_head_attention_forward(**call)
    call.update(out_proj_weight=_identity_for(call["query"]), out_proj_bias=None)
    heads, scores = F.multi_head_attention_forward(**call)
    return F.linear(heads, weight, bias), scores


def _lstm(from_input: Tensor, from_state: Tensor, state: State) -> State:
    enter, forget, candidate, leave = (from_input + from_state).chunk(4, -1)
    cell = forget.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell


def _gru(from_input: Tensor, from_state: Tensor, state: State) -> State:
    reset, update, new = from_input.chunk(3, -1)
    state_reset, state_update, state_new = from_state.chunk(3, -1)
    new = (new + (reset + state_reset).sigmoid() * state_new).tanh()
    return (new + (update + state_update).sigmoid() * (state[0] - new),)


def _rnn_tanh(from_input: Tensor, from_state: Tensor, state: State) -> State:
    return ((from_input + from_state).tanh(),)


def _rnn_relu(from_input: Tensor, from_state: Tensor, state: State) -> State:
    return ((from_input + from_state).relu(),)


def _cell(
    step: Step,
    input: Tensor,
    hx: Tensor | Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor | State:
    state = (hx,) if isinstance(hx, Tensor) else tuple(hx)
    state = step(F.linear(input, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state[0] if isinstance(hx, Tensor) else state


def _direction(
    step: Step,
    rows: Tensor,
    spans: Sequence[slice],
    state: State,
    weights: Sequence[Tensor],
    has_biases: bool,
) -> tuple[list[Tensor], State]:
    """Each span's output, and the last state. A span has a row for each sequence still running.

    The products with the inputs need no state, so they share one round. The product with the state
    then takes a round for each step.
    """
    w_ih, w_hh, *others = weights
    b_ih, b_hh, *projection = others if has_biases else (None, None, *others)
    from_inputs, outputs = F.linear(rows, w_ih, b_ih), []
    for span in spans:
        active = tuple(part[: span.stop - span.start] for part in state)
        output, *rest = step(from_inputs[span], F.linear(active[0], w_hh, b_hh), active)
        if projection:
            output = F.linear(output, projection[0])  # type: ignore[arg-type]
        outputs.append(output)
        pairs = zip((output, *rest), state, strict=True)
        state = tuple(torch.cat([new, old[len(new) :]]) for new, old in pairs)
    return outputs, state


def _packed(
    step: Step,
    rows: Tensor,
    sizes: Sequence[int],
    hx: Tensor | Sequence[Tensor],
    weights: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    first = (hx,) if isinstance(hx, Tensor) else hx
    spans = [slice(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]
    ways = (1, -1) if bidirectional else (1,)
    each = len(weights) // (layers * len(ways))
    last: list[State] = []
    for layer in range(layers):
        if layer > 0:
            rows = F.dropout(rows, dropout, train)
        sides = []
        for way in ways:
            index = len(last)
            state = tuple(part[index] for part in first)
            own = weights[index * each : (index + 1) * each]
            outputs, state = _direction(step, rows, spans[::way], state, own, has_biases)
            sides.append(torch.cat(outputs[::way]))
            last.append(state)
        rows = torch.cat(sides, -1)
    return rows, *map(torch.stack, zip(*last, strict=True))


def _layers(step: Step, input: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """torch has two signatures under one name: for a packed sequence, and for a padded one."""
    if not isinstance(args[2], bool):
        return _packed(step, input, args[0].tolist(), *args[1:])
    *options, batch_first = args
    x = input.transpose(0, 1) if batch_first else input
    rows, *last = _packed(step, x.flatten(0, 1), [x.shape[1]] * len(x), *options)
    y = rows.unflatten(0, x.shape[:2])
    return y.transpose(0, 1) if batch_first else y, *last


for _step in (_lstm, _gru, _rnn_tanh, _rnn_relu):
    _name = _step.__name__.removeprefix("_")
    PRODUCTS[_name] = functools.partial(_layers, _step)
    PRODUCTS[f"{_name}_cell"] = functools.partial(_cell, _step)
