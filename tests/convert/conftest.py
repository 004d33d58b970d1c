import pytest
import torch

import pcmm_torch as pcmm


@pytest.fixture
def check(requests_of):
    """Converts a model and checks it against float and against simulation.

    Returns the names that the evaluator was asked for, in order.
    """

    def run(model, *inputs, only=None, **kwargs):
        options = {"weight_bits": 12, "activation_bits": 14, "only": only}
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
