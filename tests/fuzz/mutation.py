"""Changes that keep an input's structure and recompute its digests, so they reach past those."""

import contextlib
import hashlib
import json
import math

import numpy as np

EDGES = [0, 1, 2, 3, *(2**k + d for k in (7, 8, 15, 21, 31, 32, 40, 63, 64) for d in (-1, 0, 1))]
REALS = [0.0, -0.0, 0.5, 1.0, -1.0, 5e-324, 1e-300, 1e308, math.inf, -math.inf, math.nan]
WORDS = [
    *("", " ", "-", "+1", "1.0", "1_0", "٣", "²", "\0", "\ud800", "\x1b[2J", "../x", "9" * 5000),
    *("int64", "float32", "float64", "paillier", "ec-elgamal-p256", "auto", "cussen", "bitplane"),
    *("linear", "conv", "same", "valid", "zeros", "reflect", "replicate", "circular", "onnx"),
]
DTYPES = {
    f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}")
    for kind, sizes in (("u", (1, 4, 8)), ("i", (1, 2, 4, 8)), ("f", (2, 4, 8)))
    for size in sizes
}


def mutate_bytes(data, rng, tokens=()):
    start = rng.randint(0, len(data))
    stop = rng.choice([start, start + 1, start + rng.randint(0, 16), len(data)])
    other = rng.randint(0, len(data))
    pieces = [b"", rng.randbytes(1), rng.randbytes(len(data[start:stop])), data[other:][:20]]
    piece = rng.choice(tokens if tokens and rng.random() < 0.7 else pieces)
    return data[:start] + piece + data[stop:]


def mutate_integer(value, rng):
    edge = rng.choice(EDGES)
    return rng.choice(
        [value + 1, value - 1, 2 * value, value ^ 1 << rng.randrange(64), edge, -edge]
    )


def mutate_text(text, rng):
    """Text, which may itself be a number, hexadecimal or JSON."""
    if rng.random() < 0.8:
        with contextlib.suppress(ValueError):
            if len(text) > 40 and text.isalnum():
                return mutate_bytes(bytes.fromhex(text), rng).hex()
            return json.dumps(mutate_json(json.loads(text), rng))
    return rng.choice(WORDS)


def mutate_json(value, rng):
    """A copy with one change, most often at a leaf."""
    if isinstance(value, dict | list) and value and rng.random() < 0.97:
        value = value.copy()
        keys = list(value) if isinstance(value, dict) else range(len(value))
        # Larger parts are chosen more often.
        (key,) = rng.choices(keys, [len(str(value[key])[:2000]) ** 0.5 + 1 for key in keys])
        if (roll := rng.random()) < 0.04:
            del value[key]
        elif roll < 0.08 and isinstance(value, list):
            value.insert(key, value[key])
        elif roll < 0.12:
            value[key] = value[rng.choice(keys)]
        else:
            value[key] = mutate_json(value[key], rng)
        return value
    if rng.random() < 0.85:
        if isinstance(value, bool):
            return not value
        if isinstance(value, int):
            return mutate_integer(value, rng)
        if isinstance(value, str):
            return mutate_text(value, rng)
    return rng.choice([None, True, 1, [], {}, [value], rng.choice(REALS), rng.choice(WORDS)])


def sha256_of_json(value, *more):
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(b"".join([text.encode(), *more])).hexdigest()


def mutate_array(array, rng):
    flat, shape = array.ravel().copy(), list(array.shape)
    axis = rng.randrange(array.ndim or 1)
    match rng.randrange(10):
        case 0:
            with np.errstate(all="ignore"):
                return array.astype(rng.choice(list(DTYPES.values())))
        case 1:
            return rng.choice([flat, array.T, array[None], np.expand_dims(array, axis)])
        case 2:
            shape[axis : axis + 1] = rng.choice([[], [0], [1], [2], [5], [1, 3], [0, 2**33]])
            if math.prod(shape) < 4000:
                return np.resize(flat, shape)
        case 3 if array.size and array.ndim:  # whole rows, so that points stay on the curve
            size = shape[axis]
            return array.take(rng.choices(range(size), k=size + rng.randint(-1, 1)), axis)
        case 4 if array.size and array.ndim:
            changed = array.copy()
            changed[tuple(rng.randrange(size) for size in shape[: axis + 1])] = 0
            return changed
    if flat.size:
        index = rng.randrange(flat.size)
        if array.dtype.kind == "f":
            with np.errstate(all="ignore"):
                flat[index] = rng.choice(REALS)
        else:
            value = rng.choice([mutate_integer(int(flat[index]), rng), int(rng.choice(flat))])
            flat[index] = np.uint64(value % 2**64).astype(array.dtype)
    return flat.reshape(array.shape)


def split_container(data):
    length = int.from_bytes(data[:8], "little")
    return json.loads(data[8 : 8 + length]), data[8 + length :]


def join_container(header, body):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def seal_container(fields, arrays):
    """A container as docs/formats.md defines it, written without the package."""
    codes = {dtype: code for code, dtype in DTYPES.items()}
    outline = [[name, codes[arrays[name].dtype], arrays[name].shape] for name in sorted(arrays)]
    parts = [arrays[name].tobytes() for name in sorted(arrays)]
    header = {"__metadata__": fields | {"checksum": sha256_of_json([fields, outline], *parts)}}
    end = 0
    for (name, code, shape), part in zip(outline, parts, strict=True):
        header[name] = {
            "dtype": code,
            "shape": shape,
            "data_offsets": [end, end := end + len(part)],
        }
    return join_container(header, b"".join(parts))


def mutate_container(data, rng):
    """Mostly a valid container with other content, and sometimes a broken one."""
    if (roll := rng.random()) < 0.05:
        return mutate_bytes(data, rng)
    # An input that was broken before can only be broken further.
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError, OverflowError):
        header, body = split_container(data)
        if roll < 0.15:
            return join_container(mutate_json(header, rng), body)
        fields = {k: v for k, v in header.pop("__metadata__").items() if k != "checksum"}
        arrays = {}
        for name, entry in header.items():
            flat = np.frombuffer(body[slice(*entry["data_offsets"])], DTYPES[entry["dtype"]])
            arrays[name] = flat.reshape(entry["shape"])
        if roll < 0.45:
            fields = {**mutate_json(fields, rng)}
        elif roll < 0.47:
            del arrays[rng.choice(list(arrays))]
        else:
            name = rng.choice(list(arrays))
            arrays[name] = mutate_array(arrays[name], rng)
        return seal_container(fields, arrays)
    return mutate_bytes(data, rng)


def seal_manifest(content):
    content = {name: value for name, value in content.items() if name != "digest"}
    return json.dumps(content | {"digest": sha256_of_json(content)}).encode()


def mutate_manifest(data, rng):
    if rng.random() < 0.95:
        with contextlib.suppress(ValueError, AttributeError):
            return seal_manifest(mutate_json(json.loads(data), rng))
    return mutate_bytes(data, rng)
