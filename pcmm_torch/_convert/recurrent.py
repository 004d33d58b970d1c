"""torch's recurrent layers and cells, for when their weights are sealed.

The products with a sequence's inputs need no state, so each direction of each layer asks for them
all in one round. The product with the state then takes a round for each step.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .sealed import HANDLERS

State = tuple[Tensor, ...]
Step = Callable[[Tensor, Tensor, State], State]
"""From the products with the input and with the state, and the state, to the next state."""


def _lstm(from_input: Tensor, from_state: Tensor, state: State) -> State:
    enter, forget, candidate, leave = (from_input + from_state).chunk(4, -1)
    cell = forget.sigmoid() * state[1] + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell


def _gru(from_input: Tensor, from_state: Tensor, state: State) -> State:
    (reset, update, new), theirs = from_input.chunk(3, -1), from_state.chunk(3, -1)
    new = (new + (reset + theirs[0]).sigmoid() * theirs[2]).tanh()
    return (new + (update + theirs[1]).sigmoid() * (state[0] - new),)


_STEPS: dict[str, Step] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_input, from_state, _: ((from_input + from_state).tanh(),),
    "rnn_relu": lambda from_input, from_state, _: ((from_input + from_state).relu(),),
}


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
    """Each span's output, and the last state. A span has a row for each sequence still running."""
    w_ih, w_hh, *others = weights
    b_ih, b_hh, *projection = others if has_biases else (None, None, *others)
    from_inputs, outputs = F.linear(rows, w_ih, b_ih), []
    for span in spans:
        active = tuple(part[: span.stop - span.start] for part in state)
        output, *rest = step(from_inputs[span], F.linear(active[0], w_hh, b_hh), active)
        outputs.append(F.linear(output, projection[0]) if projection else output)  # type: ignore[arg-type]
        pairs = zip((outputs[-1], *rest), state, strict=True)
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
    each = len(weights) // (layers * (1 + bidirectional))
    last: list[State] = []
    for layer in range(layers):
        rows, sides = F.dropout(rows, dropout, train) if layer else rows, []
        for way in (1, -1)[: 1 + bidirectional]:
            index = len(last)
            state, own = tuple(part[index] for part in first), weights[index * each :][:each]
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


for _name, _step in _STEPS.items():
    HANDLERS[_name] = functools.partial(_layers, _step)
    HANDLERS[f"{_name}_cell"] = functools.partial(_cell, _step)
