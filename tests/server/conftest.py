import threading

import pytest
import torch
from torch import nn

import pcmm_torch as pcmm
from pcmm_torch._server.models import LocalEngine
from tests.server.parties import PATIENCE, TOKEN, in_thread, integers, network


def exported(folder, seed):
    torch.manual_seed(seed)
    pcmm.export(pcmm.convert(network(), weight_bits=8, activation_bits=12), folder / "net.pcmm")
    return folder / "net.pcmm"


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("served"), 1)


@pytest.fixture(scope="session")
def other_bundle(tmp_path_factory):
    """The same architecture with other weights."""
    return exported(tmp_path_factory.mktemp("served"), 2)


@pytest.fixture(scope="session")
def local(bundle):
    """What every served result must equal."""
    return pcmm.load(bundle, model=network(), simulate=True)


@pytest.fixture(scope="session")
def expanding(tmp_path_factory):
    """A layer whose reply is about 2,500 times its request."""
    path = tmp_path_factory.mktemp("served") / "expanding.pcmm"
    model = nn.Sequential(nn.ConvTranspose2d(1, 1, 1, stride=50))
    pcmm.export(pcmm.convert(model, weight_bits=8, activation_bits=12), path)
    return path


@pytest.fixture(scope="package")
def server(bundle):
    with in_thread(bundle, token=TOKEN) as address:
        yield address


@pytest.fixture(scope="session")
def key():
    return pcmm.SecretKey.generate()


@pytest.fixture
def body(key):
    """A request for the linear layer."""
    return key.public_key.encrypt(integers(3, 36)).to_bytes()


@pytest.fixture
def brake(monkeypatch):
    """Holds each evaluation in its thread until `brake.release.set()`, and counts them."""

    class Brake:
        release, entered = threading.Event(), 0

    def held(*arguments, **options):
        Brake.entered += 1
        assert Brake.release.wait(PATIENCE)
        return answer(*arguments, **options)

    answer = LocalEngine.answer
    monkeypatch.setattr(LocalEngine, "answer", held)
    yield Brake
    Brake.release.set()
