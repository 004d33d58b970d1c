"""Keys on the plain-digit model, and on real ciphertexts where the native package is built."""

import sys

import pytest

from pcmm_torch import tfhe
from tests.tfhe import model


@pytest.fixture(scope="session")
def native():
    return pytest.importorskip(
        "pcmm_tfhe_native", reason="the native TFHE package is not built; run `make tfhe`"
    )


@pytest.fixture(scope="session")
def real_keys(native):
    key = tfhe.SecretKey.generate()
    return key, key.evaluation_key()


@pytest.fixture
def model_keys(monkeypatch):
    monkeypatch.setitem(sys.modules, "pcmm_tfhe_native", model)
    key = tfhe.SecretKey.generate()
    return key, key.evaluation_key()


@pytest.fixture(params=["model", "real"])
def keys(request):
    """Runs the test once on each."""
    return request.getfixturevalue(f"{request.param}_keys")
