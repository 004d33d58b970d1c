"""Fixtures for all tests: seeds, the backends, and the public test data."""

import os
import secrets
import signal
from pathlib import Path

import hypothesis
import pytest
import torch
from torch import nn

import pcmm_torch as pcmm

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# A background job starts with Ctrl-C ignored, and would pass that on to the processes it tests.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    # `backend` and `seed` hold no state that one example could leave for the next.
    suppress_health_check=[
        hypothesis.HealthCheck.function_scoped_fixture,
        hypothesis.HealthCheck.too_slow,
    ],
)
hypothesis.settings.load_profile("seeded")


def pytest_report_header():
    return f"pcmm backends: {', '.join(pcmm.backends())}"


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", pcmm.backends(), indirect=True)


@pytest.fixture
def backend(request):
    """Runs the test once on each backend."""
    with pcmm.use_backend(request.param):
        yield request.param


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def state_folder(tmp_path_factory):
    """Where a server keeps its clients' usage by default, in place of the user's own folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session", autouse=True)
def cache_of_shared_fixtures(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PCMM_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def empty_cache(cache_of_shared_fixtures):
    """No test touches the user's own cache, or finds what another test left."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PCMM_CACHE", str(Path(os.environ["PCMM_CACHE"], secrets.token_hex(8))))
        yield


@pytest.fixture(scope="session")
def test_data():
    """The folder of public data sets and models, which is kept outside the repository."""
    beside = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("PCMM_TEST_DATA", beside))
    if not folder.is_dir():
        pytest.skip("the public test data is absent; set PCMM_TEST_DATA to its folder")
    return folder


@pytest.fixture
def requests_of():
    """Makes a converted model log each (name, ciphertext) of samples that its evaluator is given.

    With `once_too`, the log also has the requests for images and convolutions' set-ups.
    """

    from pcmm_torch._elgamal.compact import is_image_request
    from pcmm_torch._torch.surgery import client_layers

    def spy(private, *, once_too=False):
        layers = client_layers(private)
        link, log = layers[0].link, []
        geometries = {layer.name: layer.served.geometry for layer in layers}
        evaluate = link.transport

        def logged(name, enc):
            geometry = geometries[name]
            is_set_up = geometry.for_request(enc.shape) is not geometry
            if once_too or not (is_set_up or is_image_request(geometry, enc)):
                log.append((name, enc))
            return evaluate(name, enc)

        link.transport = logged
        return log

    return spy


LAYERS = {
    "linear": lambda: (nn.Linear(6, 4), (3, 6)),
    "conv1d": lambda: (nn.Conv1d(6, 4, 3, padding=1, padding_mode="reflect"), (2, 6, 5)),
    "grouped": lambda: (nn.Conv2d(6, 4, 2, stride=2, padding=1, groups=2), (2, 6, 4, 3)),
    "depthwise": lambda: (nn.Conv2d(6, 6, 2, dilation=2, groups=6), (2, 6, 4, 4)),
    "conv3d": lambda: (nn.Conv3d(6, 2, (1, 2, 2)), (2, 6, 2, 2, 3)),
    "transposed": lambda: (nn.ConvTranspose2d(6, 4, 2, stride=2, groups=2), (2, 6, 2, 2)),
}


@pytest.fixture(params=LAYERS)
def each_layer(request, seed):
    """A layer of each kind with six input features, in float64, and the shape of a batch for it."""
    layer, shape = LAYERS[request.param]()
    return layer.double().requires_grad_(False), shape
