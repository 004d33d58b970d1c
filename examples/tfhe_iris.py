"""Classify Fisher's iris flowers on a server that never sees them, in one round.

The whole network, ReLU included, runs in a second process that has the evaluation key and the
request's bytes, and no secret key. Needs `make tfhe` and scikit-learn.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch

import pcmm_torch as pcmm
from pcmm_torch import tfhe

INPUT_BITS = 4
LARGEST_WEIGHT = 7
ROUNDED_DIGITS = 3
WEIGHT_BITS, BIAS_BITS = 3, 12  # all that the size of a reply shows of them

Layer = tuple[torch.Tensor, torch.Tensor]  # integer weights, and a column of biases


def serve(layers: list[Layer], evaluation_key: bytes, request: bytes) -> tuple[bytes, int]:
    """All that the server does."""
    (w1, b1), (w2, b2) = layers
    ev = tfhe.EvaluationKey.from_bytes(evaluation_key)
    x = tfhe.EncryptedIntegers.from_bytes(request)
    hidden = ev.matmul(pcmm.Plan.compile(w1), x, bits=WEIGHT_BITS)
    hidden = ev.relu(ev.add(hidden, b1, bits=BIAS_BITS))
    hidden = ev.round(hidden, ROUNDED_DIGITS)  # fewer digits make the next layer cheaper
    scores = ev.matmul(pcmm.Plan.compile(w2), hidden, bits=WEIGHT_BITS)
    scores = ev.add(scores, b2, bits=BIAS_BITS)
    return scores.to_bytes(), ev.bootstraps


def integer_model(layers: list[Layer], x: torch.Tensor) -> torch.Tensor:
    (w1, b1), (w2, b2) = layers
    step = 2**ROUNDED_DIGITS
    hidden = ((w1 @ x + b1).relu() + step // 2) // step * step
    return w2 @ hidden + b2


def train(x: torch.Tensor, labels: torch.Tensor) -> list[Layer]:
    """Fit a 4-3-3 network in floating point, and round it to integers."""
    first, second = torch.nn.Linear(4, 3), torch.nn.Linear(3, 3)
    network = torch.nn.Sequential(first, torch.nn.ReLU(), second)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.03, weight_decay=1e-3)
    scale = 2.0**INPUT_BITS
    for _ in range(400):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(x.T / scale), labels).backward()
        optimizer.step()
    layers = []
    for layer in (first, second):
        gain = LARGEST_WEIGHT / layer.weight.abs().max().item()
        scale *= gain
        weights, bias = layer.weight * gain, layer.bias[:, None] * scale
        layers.append((weights.round().long(), bias.round().long()))
    return layers


def main() -> None:
    from sklearn.datasets import load_iris  # here, so that the server starts without it

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flowers", type=int, default=3, choices=range(1, 51), metavar="1..50")
    count = parser.parse_args().flowers

    torch.manual_seed(0)
    iris = load_iris()
    order = torch.randperm(150)
    sizes, labels = torch.tensor(iris.data)[order].T, torch.tensor(iris.target)[order]
    centred = sizes - sizes[:, :100].mean(dim=1, keepdim=True)
    largest = 2**INPUT_BITS - 1
    x = centred / centred[:, :100].abs().amax(dim=1, keepdim=True) * largest
    x = x.round().clamp(-largest, largest).long()  # a column for each flower
    layers = train(x[:, :100], labels[:100])
    x, labels = x[:, 100:], labels[100:]
    expected = integer_model(layers, x)
    accuracy = (expected.argmax(dim=0) == labels).double().mean()
    print(f"integer model: accuracy {accuracy:.0%} on 50 held-out flowers")

    key = tfhe.SecretKey.generate()
    evaluation_key = key.evaluation_key().to_bytes()
    request = key.encrypt(x[:, :count], bits=INPUT_BITS).to_bytes()
    start = time.perf_counter()
    # Spawned, since a forked process would inherit the secret key.
    with ProcessPoolExecutor(1, get_context("spawn")) as server:
        reply, bootstraps = server.submit(serve, layers, evaluation_key, request).result()
    seconds = time.perf_counter() - start
    scores = key.decrypt(tfhe.EncryptedIntegers.from_bytes(reply))

    for got, plain in zip(scores.T, expected.T, strict=False):
        print(
            f"{iris.target_names[got.argmax()]}: encrypted {got.tolist()}, plain {plain.tolist()}"
        )
    print(f"server: {bootstraps:,} bootstraps, {seconds:.1f} s with its start")
    print(f"bytes: key {len(evaluation_key):,}, request {len(request):,}, reply {len(reply):,}")
    if not torch.equal(scores, expected[:, :count]):
        raise SystemExit("the encrypted scores differ from the integer model's")


if __name__ == "__main__":
    main()
