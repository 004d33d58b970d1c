import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import pcmm_torch as pcmm
from pcmm_torch._elgamal.points import current_backend


@pytest.fixture(autouse=True)
def no_setting(monkeypatch):
    monkeypatch.delenv("PCMM_BACKEND", raising=False)


@pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="reads x86 CPU flags"
)
def test_the_backends_are_those_that_the_cpu_runs_and_the_fastest_is_the_default():
    flags = Path("/proc/cpuinfo").read_text().split()
    needs = {"ifma": "avx512ifma", "avx2": "avx2", "portable": "fpu"}
    expected = [name for name, flag in needs.items() if flag in flags]
    assert pcmm.backends() in (expected, [*expected, "miracl"])
    assert current_backend() == expected[0]


@pytest.mark.skipif(os.environ.get("PCMM_MIRACL") != "1", reason="PCMM_MIRACL=1 is not set")
def test_miracl_is_built_where_it_is_required():
    assert pcmm.backends()[-1] == "miracl"


def test_a_choice_overrides_the_environment_for_one_block_of_one_thread(monkeypatch):
    first, last = pcmm.backends()[0], pcmm.backends()[-1]
    monkeypatch.setenv("PCMM_BACKEND", last)
    with pcmm.use_backend(first), ThreadPoolExecutor(1) as other:
        assert current_backend() == first
        assert other.submit(current_backend).result() == last
    assert current_backend() == last


def test_an_unknown_backend_is_refused_with_the_choices(monkeypatch):
    with pytest.raises(pcmm.UnsupportedError, match=r"'gpu'.*portable"), pcmm.use_backend("gpu"):
        pass
    monkeypatch.setenv("PCMM_BACKEND", "gpu")
    with pytest.raises(pcmm.UnsupportedError, match="PCMM_BACKEND"):
        current_backend()
