"""Runs the examples of layers and converted models as a user would."""

import re
import runpy
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def output_of(capsys, monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def figure(label, output):
    return float(re.search(f"{label}: (\\S+)", output)[1])


@pytest.mark.parametrize("name", ["swap_linear.py", "stacked_layers.py"])
def test_encrypted_layers_agree_with_float(name, output_of):
    assert figure("difference from float", output_of(name)) < 0.01


def test_the_search_finds_the_planted_embedding(output_of):
    output = output_of("private_search.py")
    assert re.findall(r"embedding +(\d+)", output)[0] == "4321"
    assert figure("difference from float", output) < 0.005


def test_the_filter_removes_the_whistle(output_of):
    output = output_of("fir_filter.py")
    assert figure("before", output) < 3
    assert figure("after", output) > 40
    assert figure("difference from float", output) < 0.001


@pytest.mark.slow
def test_the_sentiment_model_agrees_with_float(output_of):
    pytest.importorskip("transformers")
    try:
        output = output_of("sentiment.py")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    assert "Estimated time" in output
    assert re.findall(r"^(\w+): (\w+) \(99", output, re.MULTILINE) == [
        ("float", "POSITIVE"),
        ("converted", "POSITIVE"),
    ]


@pytest.fixture
def tiny_backbone(tmp_path):
    """A DistilBERT with random weights, which knows the words of the examples' tickets."""
    transformers = pytest.importorskip("transformers")
    text = (EXAMPLES / "private_head.py").read_text().lower()
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(re.findall(r"\w+", text)))]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    sizes = {"dim": 32, "hidden_dim": 32, "n_layers": 1, "n_heads": 2, "initializer_range": 0.3}
    config = transformers.DistilBertConfig(vocab_size=len(words), **sizes)
    transformers.DistilBertModel(config).save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["private_head.py", "private_adapter.py"])
def test_a_private_part_on_a_small_backbone_agrees_with_float(name, output_of, tiny_backbone):
    pytest.importorskip("peft")
    assert figure("difference from float", output_of(name, "--backbone", tiny_backbone)) < 0.01


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["private_head.py", "private_adapter.py"])
def test_a_private_part_on_distilbert_sorts_a_new_ticket(name, output_of):
    pytest.importorskip("peft")
    try:
        output = output_of(name)
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    assert "topic: delivery" in output
    assert figure("difference from float", output) < 0.01
