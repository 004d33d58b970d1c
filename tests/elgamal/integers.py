"""P-256 in Python's integers, as an oracle for the native core."""

import numpy as np

P = 2**256 - 2**224 + 2**192 + 2**96 - 1


def to_pair(point):
    """(x, y), or None for infinity."""
    x, y = (int.from_bytes(half.tobytes(), "little") for half in point.reshape(2, 4))
    return (x, y) if y else None


def to_point(pair):
    return np.frombuffer(b"".join(c.to_bytes(32, "little") for c in pair or (0, 0)), np.uint64)


def plus(a, b):
    if a is None or b is None:
        return a or b
    if a[0] == b[0] and a[1] != b[1]:
        return None
    rise, run = (3 * a[0] ** 2 - 3, 2 * a[1]) if a == b else (a[1] - b[1], a[0] - b[0])
    slope = rise * pow(run, -1, P)
    x = (slope**2 - a[0] - b[0]) % P
    return x, (slope * (a[0] - x) - a[1]) % P


def combination(weights, points):
    """The sum of each point times its weight."""
    terms = [(int(w), to_pair(point)) for w, point in zip(weights, points, strict=True)]
    total = None
    for bit in reversed(range(int(np.abs(weights).max(initial=0)).bit_length())):
        total = plus(total, total)
        for weight, pair in terms:
            if pair and abs(weight) >> bit & 1:
                total = plus(total, pair if weight > 0 else (pair[0], P - pair[1]))
    return to_point(total)
