"""Four models from the Hugging Face hub, converted and run encrypted beside float.

One thread, and one process for each model, so that the peak memory is its own. All four take
about ten minutes. Needs transformers, timm and scikit-learn.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import pcmm_torch as pcmm
from pcmm_torch._torch.surgery import client_layers

from .convert import timing_native_calls
from .harness import Row, parser, report
from .memory import peak_bytes

REVIEWS = [
    "I loved it.",
    "A dull mess.",
    "Funny and warm.",
    "Far too long.",
    "A fine cast.",
    "It never works.",
    "Not bad at all",
    "I fell asleep.",
]
SWEPT_BITS = [(4, 12), (6, 12), (8, 8), (8, 12), (12, 14)]
NO_DOWNLOAD = 3
"""The exit status when a model cannot be fetched."""


class Task(NamedTuple):
    """`inputs` are those of one forward pass. `run` gives the result that is compared."""

    model: nn.Module
    inputs: dict[str, Any]
    run: Callable[[Any], Tensor]
    bits: tuple[int, int] = (8, 12)


def from_hub(kind: str, name: str, texts: list[str]) -> tuple[Any, dict[str, Any]]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(texts, padding=len(texts) > 1, return_tensors="pt")
    return getattr(transformers, kind).from_pretrained(name), dict(tokens)


def minilm() -> Task:
    text = "The server computes on numbers that it cannot read."
    model, tokens = from_hub("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", [text])
    return Task(model, tokens, lambda network: network(**tokens).last_hidden_state.mean(1))


def distilbert() -> Task:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, tokens = from_hub("AutoModelForSequenceClassification", name, REVIEWS)
    return Task(model, tokens, lambda network: network(**tokens).logits)


def distilgpt2() -> Task:
    model, tokens = from_hub("AutoModelForCausalLM", "distilbert/distilgpt2", ["Once upon a time"])
    options = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": model.config.eos_token_id}
    return Task(model, tokens, lambda network: network.generate(**tokens, **options), (12, 14))


def resnet18() -> Task:
    import timm
    from PIL import Image
    from sklearn.datasets import load_sample_image

    model = timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photograph = prepare(Image.fromarray(load_sample_image("china.jpg")))[None]
    assert photograph.shape == (1, 3, 224, 224)
    return Task(model, {"x": photograph}, lambda network: network(photograph))


TASKS = {task.__name__: task for task in (minilm, distilbert, distilgpt2, resnet18)}


def closeness(result: Tensor, expected: Tensor) -> Row:
    if not result.is_floating_point():
        return {"same_tokens": torch.equal(result, expected)}
    return {
        "error": float((result - expected).norm() / expected.norm()),
        "cosine": float(torch.cosine_similarity(result.flatten(), expected.flatten(), dim=0)),
    }


@torch.no_grad()
def sweep(name: str, task: Task) -> list[Row]:
    expected, rows = task.run(task.model), []
    for weights, activations in SWEPT_BITS:
        bits = {"weight_bits": weights, "activation_bits": activations}
        result = task.run(pcmm.convert(task.model, simulate=True, **bits))
        rows.append({"model": name, **bits, **closeness(result, expected)})
    return rows


@torch.no_grad()
def measure(name: str, task: Task) -> Row:
    torch.set_num_threads(1)
    bits = dict(zip(("weight_bits", "activation_bits"), task.bits, strict=True))
    start = time.perf_counter()
    private = pcmm.convert(task.model, **bits)
    converting, peak_converting = time.perf_counter() - start, peak_bytes()

    link = client_layers(private)[0].link
    evaluate, sizes = link.transport, []

    def counting(layer: str, request: pcmm.EncryptedTensor) -> pcmm.EncryptedTensor:
        reply = evaluate(layer, request)
        size = 33 if isinstance(request, pcmm.CompactTensor) else 66
        sizes.append((size * request.numel(), size * reply.numel()))
        return reply

    link.transport = counting
    start = time.perf_counter()
    with timing_native_calls() as watch:
        result = task.run(private)
    running, peak = time.perf_counter() - start, peak_bytes()

    totals = pcmm.summary(private, **task.inputs).totals
    simulated = task.run(pcmm.convert(task.model, simulate=True, **bits))
    return {
        "model": name,
        "input": list(next(iter(task.inputs.values())).shape),
        "convert_seconds": converting,
        "run_seconds": running,
        "estimated_seconds": totals.estimated_seconds if totals.rounds == len(sizes) else None,
        "percent_outside_native": 100 * (1 - watch.seconds["native"] / running),
        "rounds": len(sizes) - len(link.compact.keys),
        "set_ups": len(link.compact.keys),  # each is one more round, and is in the bytes
        "sent_bytes": sum(sent for sent, _ in sizes),
        "received_bytes": sum(received for _, received in sizes),
        "converting_peak_bytes": peak_converting,
        "peak_bytes": peak,
        "as_simulated": torch.equal(result, simulated),
        **closeness(result, task.run(task.model)),
    }


def in_own_process(name: str) -> list[Row]:
    command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--json", "--model", name]
    finished = subprocess.run(command, stdout=subprocess.PIPE)
    if finished.returncode:
        sys.exit(finished.returncode)
    return json.loads(finished.stdout)["Pretrained models"]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--model", choices=TASKS, help="run this one only")
    arguments.add_argument(
        "--sweep", action="store_true", help="only simulate, for the error at several bits"
    )
    options = arguments.parse_args()
    if options.model is None:
        rows = [row for name in TASKS for row in in_own_process(name)]
    else:
        try:
            task = TASKS[options.model]()
        except OSError as error:
            arguments.exit(NO_DOWNLOAD, f"{options.model} cannot be downloaded: {error}\n")
        rows = sweep(options.model, task) if options.sweep else [measure(options.model, task)]
    report(options, {"Pretrained models": rows})


if __name__ == "__main__":
    main()
