import pytest
import torch

import pcmm_torch as pcmm
from tests.client.servers import BITS, network


@pytest.fixture(scope="session")
def small_bundle(tmp_path_factory):
    torch.manual_seed(1)
    path = tmp_path_factory.mktemp("compact") / "net.pcmm"
    pcmm.export(pcmm.convert(network(), **BITS), path)
    return path
