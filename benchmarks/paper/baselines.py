"""The paper's three methods as addition programs, with its Montgomery ladder (Algorithm 1).

Each is one program, so a backend keeps points in its own form from the first step to the last.
The scheduler drops steps whose results go unused, about two of each ladder, in the methods' favour.
"""

import functools
import itertools

import numpy as np

from pcmm_torch import _native
from pcmm_torch.cli.bench.workloads import Matrix


class Circuit:
    """Records additions on whole arrays of names.

    A name is a value's number plus 1, or minus that for its negation. The name 0 is zero.
    """

    def __init__(self, inputs: int, bits: int) -> None:
        self.inputs = np.arange(1, inputs + 1)
        self._steps = [np.empty((0, 3), np.int64)]
        self._values, self._bits = inputs, bits
        # A ladder starts from the point at infinity. The scheduler would fold a plain x - x away.
        x = self.inputs[:1]
        self._infinity = self.add(self.add(self.add(x, x), -x), -x)

    def add(self, a: Matrix, b: Matrix) -> Matrix:
        sums = a + b  # right as it stands wherever either is zero
        needed = (a != 0) & (b != 0)
        first, second = np.maximum(a, b)[needed], np.minimum(a, b)[needed]
        subtract = (first > 0) & (second < 0)
        self._steps.append(np.stack([abs(first) - 1, abs(second) - 1, subtract], axis=1))
        sums[needed] = np.sign(first) * (self._values + 1 + np.arange(len(first)))
        self._values += len(first)
        return sums

    def ladder(self, scalars: Matrix, names: Matrix) -> Matrix:
        """Each scalar times its value, in `bits` rounds, or more for a wider one. 0 is free."""
        magnitudes = abs(scalars)
        low, high = np.zeros_like(scalars), np.sign(scalars) * names
        for position in reversed(range(max(self._bits, int(magnitudes.max()).bit_length()))):
            if position == self._bits - 1:
                low = np.where((low == 0) & (high != 0), self._infinity, low)
            bit = magnitudes >> position & 1 == 1
            doubled = np.where(bit, high, low)
            both, twice = self.add(low, high), self.add(doubled, doubled)
            low, high = np.where(bit, both, twice), np.where(bit, twice, both)
        return low

    def program(self, outputs: Matrix) -> _native.Program:
        outputs = outputs.flatten()
        unnamed = outputs <= 0  # an output has to be a value as it stands
        outputs[unnamed] = self.add(self._infinity, outputs[unnamed])
        return _native.Program.from_steps(
            len(self.inputs), np.concatenate(self._steps), outputs - 1
        )


def schoolbook(weights: Matrix, bits: int) -> _native.Program:
    """`weights` times one column, with a ladder for every weight."""
    circuit = Circuit(weights.shape[1], bits)
    terms = circuit.ladder(weights, circuit.inputs)
    return circuit.program(functools.reduce(circuit.add, terms.T))


def cussen(weights: Matrix, bits: int) -> _native.Program:
    """`weights` times one column by Algorithm 3 as printed.

    The package's own planner also folds signs and needs no ladder, so it would flatter the method.
    """
    circuit = Circuit(weights.shape[1], bits)
    terms = _multiples(circuit, weights, rounds=4)
    return circuit.program(functools.reduce(circuit.add, terms.T))


def _multiples(circuit: Circuit, weights: Matrix, rounds: int) -> Matrix:
    """Algorithm 2 on every column. A duplicate stays, as a difference of 0, which is free."""
    order = np.argsort(weights, axis=0)
    rising = np.take_along_axis(weights, order, axis=0)
    differences = np.diff(rising, axis=0, prepend=0)
    if rounds > 1:
        steps = _multiples(circuit, differences, rounds - 1)
        products = list(itertools.accumulate(steps, circuit.add))
    else:
        firsts = circuit.ladder(np.where(differences, rising, 0), circuit.inputs)
        source = np.maximum.accumulate(np.where(differences, np.indices(rising.shape)[0], 0))
        products = np.take_along_axis(firsts, source, axis=0)
    return np.take_along_axis(np.asarray(products), np.argsort(order, axis=0), axis=0)


def strassen(weights: Matrix, bits: int) -> _native.Program:
    """`weights` times a whole matrix, which is read and written row by row as one long column.

    Both are square, with a power of two for a side. The recursion goes down to single entries.
    """
    circuit = Circuit(weights.size, bits)
    return circuit.program(_strassen(circuit, weights, circuit.inputs.reshape(weights.shape)))


def _strassen(circuit: Circuit, a: Matrix, b: Matrix) -> Matrix:
    """The products of two stacks of matrices: plain integers in `a`, and names in `b`."""
    if a.shape[-1] == 1:
        return circuit.ladder(a, b)
    add = circuit.add
    (a11, a12), (a21, a22) = _quarters(a)
    (b11, b12), (b21, b22) = _quarters(b)
    left = [a11 + a22, a21 + a22, a11, a22, a11 + a12, a21 - a11, a12 - a22]
    right = [add(b11, b22), b11, add(b12, -b22), add(b21, -b11), b22, add(b11, b12), add(b21, b22)]
    m1, m2, m3, m4, m5, m6, m7 = _strassen(circuit, np.stack(left), np.stack(right))
    return np.block(
        [
            [add(add(m1, m4), add(m7, -m5)), add(m3, m5)],
            [add(m2, m4), add(add(m1, -m2), add(m3, m6))],
        ]
    )


def _quarters(matrices: Matrix) -> list[list[Matrix]]:
    return [np.split(half, 2, axis=-1) for half in np.split(matrices, 2, axis=-2)]
