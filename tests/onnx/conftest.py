import pytest

import pcmm_torch as pcmm
from tests.onnx.models import arrays, assert_close, reference, session


@pytest.fixture(scope="session")
def key():
    return pcmm.SecretKey.generate()


@pytest.fixture
def bundle(tmp_path):
    return tmp_path / "net.pcmm"


@pytest.fixture
def check(bundle, key):
    """Exports a model, and holds its encrypted run to the simulated one and to onnxruntime's.

    Returns the report.
    """

    def run(model, *inputs, expected=None, tolerance=2e-3, reveal_path=False, **options):
        options = {"weight_bits": 12, "activation_bits": 12, "overwrite": True} | options
        report = pcmm.export(model, bundle, reveal_path=reveal_path, **options)
        got = arrays(pcmm.load(bundle, key=key, reveal_path=reveal_path)(*inputs))
        assert_close(got, arrays(pcmm.load(bundle, simulate=True)(*inputs)), 0)
        assert_close(got, expected or reference(session(model), *inputs), tolerance)
        return report

    return run


@pytest.fixture(scope="session")
def simulated(key):
    """Converts a model at many bits, and holds its simulation to onnxruntime. Returns it."""

    def run(model, *inputs, expected=None, tolerance=1e-3, **options):
        options = {"weight_bits": 15, "activation_bits": 15} | options
        private = pcmm.convert(model, key=key, simulate=True, **options)
        expected = expected or reference(session(model), *inputs)
        assert_close(arrays(private(*inputs)), expected, tolerance)
        return private

    return run
