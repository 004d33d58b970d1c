"""What Python adds to a converted model, and what a convolution adds to a matrix product.

One thread. The first table gives the share of a forward pass that is spent outside the native
calls, and sets the measured time beside the estimate of `summary`. The second sets a 3 × 3
convolution beside the product of the same weights with as many columns, so as many additions.
"""

import contextlib
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator

import torch
from torch import nn

import pcmm_torch as pcmm
from models.networks import trained
from pcmm_torch import _native
from pcmm_torch._tensor.products import apply_kernel
from pcmm_torch._torch.surgery import client_layers
from pcmm_torch.cli.bench.workloads import Stopwatch

from .harness import Row, median_seconds, parser, report

REPEATS = 5
NATIVE_CALLS = (
    (_native, "encrypt"),
    (_native, "decrypt"),
    (_native, "mask"),
    (_native, "unmask"),
    (_native, "LogTable"),
    (_native.LayerKey, "mask_limbs"),
    (_native.LayerKey, "join_limbs"),
    (_native.Program, "run"),
)


@contextlib.contextmanager
def timing_native_calls() -> Iterator[Stopwatch]:
    """Any native call that is not listed counts as time outside."""
    watch = Stopwatch()
    originals = [(owner, name, getattr(owner, name)) for owner, name in NATIVE_CALLS]
    for owner, name, function in originals:
        setattr(owner, name, watch("native")(function))
    try:
        yield watch
    finally:
        for owner, name, function in originals:
            setattr(owner, name, function)


@contextlib.contextmanager
def counting_traffic(private: nn.Module) -> Iterator[Counter[str]]:
    """The bytes that a converted model has "sent" and "received", were its server elsewhere."""
    link, traffic = client_layers(private)[0].link, Counter[str]()
    evaluate = link.transport

    def counting(layer: str, request: pcmm.CompactTensor) -> pcmm.CompactTensor:
        reply = evaluate(layer, request)
        traffic.update(sent=len(request.to_bytes()), received=len(reply.to_bytes()))
        return reply

    link.transport = counting
    try:
        yield traffic
    finally:
        link.transport = evaluate


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def overhead(name: str, model: nn.Module, x: torch.Tensor, compact: bool = True) -> Row:
    private = pcmm.convert(model, compact=compact)
    median_seconds(lambda: private(x))  # builds the tables
    passes = []
    with timing_native_calls() as watch:
        while sum(seconds for seconds, _ in passes) < 2:
            watch.seconds.clear()
            seconds = seconds_of(lambda: private(x))
            passes.append((seconds, 1 - watch.seconds["native"] / seconds))
    seconds, outside = map(statistics.median, zip(*passes, strict=True))
    totals = pcmm.summary(private, x).totals
    return {
        "model": name,
        "compact": compact,
        "pass_seconds": seconds,
        "estimated_seconds": totals.compact.seconds if compact else totals.estimated_seconds,
        "percent_outside_native": 100 * outside,
    }


def convolution(channels: int, side: int, groups: int = 1) -> Row:
    conv = nn.Conv2d(channels, channels, 3, padding=1, groups=groups, bias=False)
    kernel = pcmm.EncryptedConv.from_float(conv)._rounded().kernel
    public = pcmm.SecretKey.generate().public_key

    def encrypted(*shape: int) -> pcmm.EncryptedTensor:
        return public.encrypt(torch.randint(-2047, 2048, shape), max_abs=2047)

    image, patches, plan = (
        encrypted(channels, side, side),
        encrypted(9 * channels, side**2),
        pcmm.Plan(kernel.matrix),
    )
    assert kernel.additions(image.shape) == plan.additions * side**2
    # In turns, so that a slow spell of the machine falls on both.
    times = [
        (seconds_of(lambda: apply_kernel(kernel, image)), seconds_of(lambda: plan @ patches))
        for _ in range(REPEATS)
    ]
    conv_seconds, product_seconds = map(statistics.median, zip(*times, strict=True))
    return {
        "input": f"{channels} x {side} x {side}" + (", depthwise" if groups > 1 else ""),
        "additions": plan.additions * side**2,
        "convolution_seconds": conv_seconds,
        "product_seconds": product_seconds,
        "ratio": conv_seconds / product_seconds,
    }


@torch.no_grad()
def main() -> None:
    options = parser(__doc__).parse_args()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    digits = torch.rand(16, 1, 28, 28)
    block = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
    models = [
        overhead("MNIST MLP, 1 digit", trained("mlp"), digits[:1]),
        overhead("MNIST MLP, 1 digit", trained("mlp"), digits[:1], compact=False),
        overhead("MNIST MLP, 16 digits", trained("mlp"), digits),
        overhead("MNIST CNN, 1 digit", trained("cnn"), digits[:1]),
        overhead("MNIST CNN, 1 digit", trained("cnn"), digits[:1], compact=False),
        overhead("MNIST CNN, 16 digits", trained("cnn"), digits),
        overhead("Transformer layer, 8 x 128", block, torch.randn(1, 8, 128)),
    ]
    shapes = [(8, 28), (32, 14), (64, 7), (32, 14, 32)]
    convolutions = [convolution(*shape) for shape in shapes]
    report(options, {"Converted models": models, "3 x 3 convolutions": convolutions})


if __name__ == "__main__":
    main()
