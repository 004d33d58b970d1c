import tempfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import pcmm_torch as pcmm
from pcmm_torch._torch.surgery import sealed_weights


@pytest.fixture
def check(requests_of):
    """Converts a model and checks it against float and against simulation.

    Returns the names that the evaluator was asked for, in order.
    """

    def run(model, *inputs, only=None, exclude=None, **kwargs):
        options = {"weight_bits": 12, "activation_bits": 14, "only": only, "exclude": exclude}
        private = pcmm.convert(model, **options)
        log = requests_of(private)
        with torch.no_grad():
            got = private(*inputs, **kwargs)
            simulated = pcmm.convert(model, simulate=True, **options)(*inputs, **kwargs)
        # With autograd on, torch's own layers keep off their fused path.
        expected = model.eval()(*inputs, **kwargs)
        torch.testing.assert_close(got, simulated, rtol=0, atol=0)
        torch.testing.assert_close(got, expected, rtol=0.01, atol=0.01)
        return [name for name, _ in log]

    return run


@pytest.fixture
def round_trip(tmp_path):
    """Exports a model that has never run, and loads it on skeletons. Returns the report."""

    def run(make, *inputs, meta=True, **options):
        private = pcmm.convert(make(), simulate=True, **options)
        bundle = Path(tempfile.mkdtemp(dir=tmp_path), "net.pcmm")
        report = pcmm.export(private, bundle)
        assert not sealed_weights(private).keys() & load_file(bundle / "client.safetensors").keys()
        assert not report.exposed
        for device in ("cpu", "meta")[: 1 + meta]:
            with torch.device(device):
                skeleton = make()
            loaded = pcmm.load(bundle, model=skeleton, simulate=True)
            torch.testing.assert_close(loaded(*inputs), private(*inputs), rtol=0, atol=0)
        return report

    return run
