"""`pcmm demo`, and the metering and the picture behind it."""

import gzip
import json
import re

import numpy as np
import pytest
import torch

import pcmm_torch as pcmm
from models.networks import as_input, description, trained, untrained
from pcmm_torch._client.links import Link
from pcmm_torch.cli import main
from pcmm_torch.cli.bench.elgamal import MeteredLink
from pcmm_torch.cli.mnist import DATA
from pcmm_torch.cli.mnist.digits import load_digits, side_by_side
from pcmm_torch.cli.mnist.networks import Private, run_trial
from tests.server.parties import TOKEN, in_process, in_thread, network


def demo(capsys, *arguments):
    assert main(["demo", *map(str, arguments)]) == 0
    out, err = capsys.readouterr()
    assert err == ""
    return out


@pytest.mark.parametrize(
    ("name", "inputs", "outputs", "rounds"),
    [("mlp", 784 + 128, 128 + 10, 2), ("cnn", 784 + 1152 + 256, 1152 + 256 + 10, 3)],
)
@pytest.mark.parametrize(("flag", "size"), [("--no-compact", 66), ("--compact", 33)])
def test_json_is_one_object_with_the_costs(capsys, flag, size, name, inputs, outputs, rounds):
    result = json.loads(demo(capsys, "--model", name, "--count", 2, "--json", flag))
    assert (result["images"], result["rounds"]) == (2, rounds)
    assert result["backend"] == pcmm.backends()[0]
    assert 0 < result["bytes_up_per_image"] - size * inputs < 500 * rounds
    assert 0 < result["bytes_down_per_image"] - size * outputs < 500 * rounds
    assert (result["set_up_bytes"] > 0) == (result["compact_layers"] == rounds) == (size == 33)
    phases = [result[f"{p}_seconds_per_image"] for p in ("encrypt", "evaluate", "decrypt")]
    assert min(phases) > 0
    assert sum(phases) <= result["seconds_per_image"]


@pytest.mark.filterwarnings("ignore::pcmm_torch.AccuracyWarning")
def test_both_accuracies_are_those_of_the_models(capsys):
    images, labels = (array[:25] for array in load_digits(DATA))
    model = trained("cnn")
    expected = [
        np.mean(each(as_input(images)).argmax(1).numpy() == labels)
        for each in (pcmm.convert(model, weight_bits=2, simulate=True), model)
    ]
    assert expected[0] < expected[1]  # so that one cannot pass for the other
    result = json.loads(demo(capsys, "--bits", 2, "--count", 25, "--method", "cussen", "--json"))
    assert [result["accuracy"], result["float_accuracy"]] == expected


def test_the_report_fits_a_terminal_and_reads_mnists_first_digit(capsys, test_data):
    out = demo(capsys, "--model", "mlp", "--count", 1, "--data", test_data / "mnist")
    assert "the answer: 7. The label is 7." in out
    assert "100.00% encrypted, 100.00% float" in out
    assert re.search(r"encrypt .*s, evaluate .*s, decrypt .*s", out)
    assert max(map(len, out.splitlines())) <= 80


def test_the_meter_counts_what_a_server_really_gets():
    images, labels = (array[:1] for array in load_digits(DATA))
    served, traffic = Link(), []
    Private.rounded("mlp", served, 8, "auto")

    def server(name, request):
        reply = served.transport(name, pcmm.EncryptedTensor.from_bytes(request)).to_bytes()
        traffic.append((len(request), len(reply)))
        return reply

    link = MeteredLink(server)
    result = run_trial(Private.rounded("mlp", link, 8, "auto"), link, images, labels)
    images_of_layers, samples = traffic[::2], traffic[1::2]
    assert result["set_up_bytes"] == np.sum(images_of_layers)
    assert [result["bytes_up_per_image"], result["bytes_down_per_image"]] == list(
        np.sum(samples, 0)
    )


@pytest.mark.parametrize(("encoding", "marks"), [("utf-8", "█▀▄"), ("ascii", '#".')])
def test_the_picture_shows_the_pixels_and_the_requests_own_bytes(encoding, marks):
    image = np.zeros((28, 28), np.uint8)
    image[:2, :3] = [[255, 255, 0], [255, 0, 255]]
    request = pcmm.SecretKey.generate().public_key.encrypt(torch.tensor(image)).to_bytes()
    _, *lines = side_by_side(image, request, encoding=encoding).splitlines()
    assert [line[:28].rstrip() for line in lines] == [marks] + [""] * 13
    shown = {bytes.fromhex(line[28:].rstrip(".")) for line in lines}
    assert len(shown) == 14
    assert all(len(start) == 20 and start in request for start in shown)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--bits 1", "--bits: '1' is not a whole number from 2 to 16"),
        ("--bits 17", "from 2 to 16"),
        ("--count 0", "--count: '0' is not a whole number of 1 or more"),
        ("--count ten", "'ten' is not a whole number"),
        ("--model resnet", "invalid choice: 'resnet'"),
        ("--method strassen", "invalid choice: 'strassen'"),
    ],
)
def test_a_bad_option_is_one_line(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", *arguments.split()])
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--count 201", "has only 200 digits"),
        ("--data absent", "absent: No such file or directory"),
        ("--data .", "has no MNIST files"),
    ],
)
def test_missing_digits_are_one_line(capsys, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--json", *arguments.split()]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


def test_the_demo_in_two_processes_gives_the_same_digits(capsys, monkeypatch, tmp_path):
    alone = json.loads(demo(capsys, "--model", "mlp", "--bits", 2, "--count", 12, "--json"))
    monkeypatch.setenv("PCMM_TOKEN", TOKEN)
    serve = ["demo", "--serve", "--model", "mlp", "--bits", 2, "--port", 0]
    with in_process(*serve, variables={"TMPDIR": str(tmp_path)}) as server:
        digest = server.process.stdout.readline().split()[1]
        options = ["--server", server.url, "--digest", digest]
        apart = json.loads(demo(capsys, *options, "--count", 12, "--json"))
        assert server.url in demo(capsys, *options, "--count", 1)
        assert server.metric("pcmm_evaluation_seconds_count") == 2 * (2 + 2 + 2)  # with the images
        assert list(tmp_path.glob("pcmm-demo-*"))
    assert not list(tmp_path.glob("pcmm-demo-*"))
    for fact in ("model", "bits", "accuracy", "bytes_up_per_image", "bytes_down_per_image"):
        assert apart[fact] == alone[fact]


def test_the_demos_client_keeps_to_a_servers_limits_and_knows_another_model(capsys, tmp_path):
    pcmm.export(pcmm.convert(trained("cnn")), tmp_path / "cnn.pcmm")
    with in_thread(tmp_path / "cnn.pcmm", max_body=100_000) as server:
        result = json.loads(demo(capsys, "--server", server.url, "--count", 2, "--json"))
    assert (result["model"], result["accuracy"]) == ("cnn", 1)
    pcmm.export(pcmm.convert(network()), tmp_path / "other.pcmm")
    with in_thread(tmp_path / "other.pcmm") as server:
        assert main(["demo", "--server", server.url]) == 1
    assert "has another model than the demo's" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--port 0", "--port needs --serve"),
        ("--token-file token", "--token-file needs --serve or --server"),
        ("--serve --port 0 --count 5", "--count is the client's to give"),
        ("--server nowhere --bits 4", "--bits is the server's to give"),
        ("--server nowhere", "'nowhere' is not a server's address"),
    ],
)
def test_an_option_of_the_other_party_is_one_line(capsys, arguments, message):
    assert main(["demo", *arguments.split()]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert message in err


@pytest.mark.parametrize("name", ["mlp", "cnn"])
def test_the_demos_bundle_opens_on_a_torch_skeleton(name, tmp_path):
    Private.rounded(name, Link(), 8, "auto").export(tmp_path / "demo.pcmm")
    x = as_input(load_digits(DATA)[0][:5])
    loaded = pcmm.load(tmp_path / "demo.pcmm", model=untrained(name), simulate=True)
    assert torch.equal(loaded(x), pcmm.convert(trained(name), weight_bits=8, simulate=True)(x))
    assert (DATA / f"{name}.json").read_text() == description(name)


def test_the_demo_is_checked_by_default(capsys):
    assert re.search("Checked +every result", demo(capsys, "--count", 1))
    assert "Checked" not in demo(capsys, "--count", 1, "--no-compact")


def test_digits_that_are_dark_on_light_get_a_hint(capsys, tmp_path):
    for path in DATA.glob("sample-*.gz"):
        data = gzip.decompress(path.read_bytes())
        inverted = data[:16] + bytes(255 - value for value in data[16:])
        (tmp_path / path.stem).write_bytes(inverted if "images" in path.name else data)
    assert main(["demo", "--model", "mlp", "--count", "1", "--data", str(tmp_path)]) == 0
    assert "dark on light" in capsys.readouterr().err
