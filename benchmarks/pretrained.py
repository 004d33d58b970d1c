"""Models from the Hugging Face hub, converted with default options and run beside float.

One thread, and one process for each model, so that the peak memory is its own. The four that run
encrypted take about twenty minutes. Needs transformers, timm and scikit-learn.
"""

import json
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import pcmm_torch as pcmm
from pcmm_torch._torch.surgery import client_layers

from .convert import counting_traffic, timing_native_calls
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
PROSE = "The server computes on numbers that it cannot read."
NARROW = {"weight_bits": 8, "activation_bits": 12}
NO_DOWNLOAD = 3
"""The exit status when a model cannot be fetched."""


class Task(NamedTuple):
    """`inputs` are those of one forward pass. `run` gives the result that is compared."""

    model: nn.Module
    inputs: dict[str, Any]
    run: Callable[[Any], Tensor]


def from_hub(kind: str, name: str, texts: list[str]) -> tuple[Any, dict[str, Any]]:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = tokenizer(texts, padding=len(texts) > 1, return_tensors="pt")
    return getattr(transformers, kind).from_pretrained(name), dict(tokens)


def minilm() -> Task:
    model, tokens = from_hub("AutoModel", "sentence-transformers/all-MiniLM-L6-v2", [PROSE])
    return Task(model, tokens, lambda network: network(**tokens).last_hidden_state.mean(1))


def distilbert() -> Task:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model, tokens = from_hub("AutoModelForSequenceClassification", name, REVIEWS)
    return Task(model, tokens, lambda network: network(**tokens).logits)


def distilgpt2() -> Task:
    model, tokens = from_hub("AutoModelForCausalLM", "distilbert/distilgpt2", ["Once upon a time"])
    options = {"max_new_tokens": 8, "do_sample": False, "pad_token_id": model.config.eos_token_id}
    return Task(model, tokens, lambda network: network.generate(**tokens, **options))


def probabilities(name: str) -> Task:
    model, tokens = from_hub("AutoModelForCausalLM", name, [PROSE])
    return Task(model, tokens, lambda network: network(**tokens).logits.softmax(-1))


def resnet(depth: int, side: int = 224) -> Task:
    import timm
    from PIL import Image
    from sklearn.datasets import load_sample_image

    model = timm.create_model(f"hf_hub:timm/resnet{depth}.a1_in1k", pretrained=True).eval()
    settings = timm.data.resolve_model_data_config(model) | {"input_size": (3, side, side)}
    prepare = timm.data.create_transform(**settings)
    photograph = prepare(Image.fromarray(load_sample_image("china.jpg")))[None]
    return Task(model, {"x": photograph}, lambda network: network(photograph))


def voice() -> Tensor:
    """Two seconds at 16 kHz, of harmonics that glide in pitch and fall silent between syllables."""
    seconds = torch.arange(32000) / 16000
    phase = 2 * torch.pi * (120 + 30 * torch.sin(3 * seconds)).cumsum(0) / 16000
    sound = sum(torch.sin(k * phase) * (1 + torch.sin(k * seconds)) / k for k in range(1, 30))
    hiss = torch.randn(len(seconds), generator=torch.Generator().manual_seed(0))
    return 0.1 * sound * torch.sin(7 * seconds).clamp(min=0) ** 2 + 3e-4 * hiss


def for_speech(kind: str, name: str, **more: Tensor) -> Task:
    import transformers

    prepare = transformers.AutoFeatureExtractor.from_pretrained(name)
    inputs = {**prepare(voice().numpy(), sampling_rate=16000, return_tensors="pt"), **more}
    model = getattr(transformers, kind).from_pretrained(name)
    return Task(model, inputs, lambda network: network(**inputs).logits)


ENCRYPTED: dict[str, Callable[[], Task]] = {
    "minilm": minilm,
    "distilbert": distilbert,
    "distilgpt2": distilgpt2,
    "resnet18": lambda: resnet(18),
}
SIMULATED: dict[str, Callable[[], Task]] = {
    "minilm": minilm,
    "distilbert": distilbert,
    "distilgpt2": lambda: probabilities("distilbert/distilgpt2"),
    "gpt2": lambda: probabilities("openai-community/gpt2"),
    "resnet18": lambda: resnet(18),
    "resnet50": lambda: resnet(50),
    "wav2vec2": lambda: for_speech("AutoModelForCTC", "facebook/wav2vec2-base-960h"),
    "whisper": lambda: for_speech(
        "AutoModelForSpeechSeq2Seq",
        "openai/whisper-tiny",
        decoder_input_ids=torch.tensor([[50258, 50259, 50359, 50363]]),  # transcribe English
    ),
}


def closeness(result: Tensor, expected: Tensor) -> Row:
    if not result.is_floating_point():
        return {"same_tokens": torch.equal(result, expected)}
    return {
        "error": float((result - expected).norm() / expected.norm()),
        "cosine": float(torch.cosine_similarity(result.flatten(), expected.flatten(), dim=0)),
    }


def simulated(task: Task, _: dict[str, Any]) -> Row:
    expected = task.run(task.model)
    row = closeness(task.run(pcmm.convert(task.model, simulate=True)), expected)
    with warnings.catch_warnings(action="ignore", category=pcmm.AccuracyWarning):
        narrow = task.run(pcmm.convert(task.model, simulate=True, **NARROW))
    return {"error": row["error"], "error_at_8/12_bits": closeness(narrow, expected)["error"]}


def encrypted(task: Task, options: dict[str, Any]) -> Row:
    """A first pass, which fetches the layers' images and sets convolutions up."""
    start = time.perf_counter()
    private = pcmm.convert(task.model, **options)
    converting, peak_converting = time.perf_counter() - start, peak_bytes()

    with counting_traffic(private) as traffic, timing_native_calls() as watch:
        start = time.perf_counter()
        result = task.run(private)
        running, peak = time.perf_counter() - start, peak_bytes()
    return {
        "input": list(next(iter(task.inputs.values())).shape),
        "convert_seconds": converting,
        "run_seconds": running,
        "percent_outside_native": 100 * (1 - watch.seconds["native"] / running),
        "layers": len(client_layers(private)),
        "sent_bytes": traffic["sent"],
        "received_bytes": traffic["received"],
        "converting_peak_bytes": peak_converting,
        "peak_bytes": peak,
        "as_simulated": torch.equal(result, task.run(pcmm.convert(task.model, simulate=True))),
        **closeness(result, task.run(task.model)),
    }


def in_own_process(name: str) -> list[Row]:
    command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--json", "--model", name]
    finished = subprocess.run(command, stdout=subprocess.PIPE)
    if finished.returncode:
        sys.exit(finished.returncode)
    return json.loads(finished.stdout)["Pretrained models"]


@torch.no_grad()
def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--model", choices=SIMULATED, help="run this one only")
    arguments.add_argument("--curve", default="p256")
    arguments.add_argument(
        "--simulate", action="store_true", help="only the error, of eight models, in two minutes"
    )
    options = arguments.parse_args()
    tasks, measure = (SIMULATED, simulated) if options.simulate else (ENCRYPTED, encrypted)
    if options.model is None:
        rows = [row for name in tasks for row in in_own_process(name)]
    elif options.model not in tasks:
        arguments.error(f"{options.model} runs only with --simulate")
    else:
        try:
            task = tasks[options.model]()
        except OSError as error:
            arguments.exit(NO_DOWNLOAD, f"{options.model} cannot be downloaded: {error}\n")
        torch.set_num_threads(1)
        rows = [{"model": options.model, **measure(task, {"curve": options.curve})}]
    report(options, {"Pretrained models": rows})


if __name__ == "__main__":
    main()
