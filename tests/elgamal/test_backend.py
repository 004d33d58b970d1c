import os
import platform
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import pcmm_torch as pcmm
from pcmm_torch._elgamal.points import GLS254, P256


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
    assert P256.backend() == expected[0]
    needs = {
        "gls254-avx512": {"avx512vbmi", "vpclmulqdq"},
        "gls254-avx2": {"avx2", "vpclmulqdq"},
        "gls254-pclmul": {"avx2", "pclmulqdq"},
        "gls254-portable": set(),
    }
    expected = [name for name, wanted in needs.items() if wanted <= set(flags)]
    assert pcmm.backends(curve="gls254") == expected
    assert GLS254.backend() == expected[0]


@pytest.mark.skipif(os.environ.get("PCMM_MIRACL") != "1", reason="PCMM_MIRACL=1 is not set")
def test_miracl_is_built_where_it_is_required():
    assert pcmm.backends()[-1] == "miracl"


def test_a_choice_overrides_the_environment_for_one_block_of_one_thread(monkeypatch):
    first, last = pcmm.backends()[0], pcmm.backends()[-1]
    monkeypatch.setenv("PCMM_BACKEND", last)
    with pcmm.use_backend(first), ThreadPoolExecutor(1) as other:
        assert P256.backend() == first
        assert other.submit(P256.backend).result() == last
    assert P256.backend() == last


def test_each_curve_keeps_its_own_choice(monkeypatch):
    monkeypatch.setenv("PCMM_BACKEND", "portable")
    assert (P256.backend(), GLS254.backend()) == ("portable", GLS254.backends[0])
    monkeypatch.setenv("PCMM_BACKEND", "portable, gls254-portable")
    assert (P256.backend(), GLS254.backend()) == ("portable", "gls254-portable")
    with pcmm.use_backend(GLS254.backends[0]):
        assert (P256.backend(), GLS254.backend()) == ("portable", GLS254.backends[0])
        with pcmm.use_backend(P256.backends[0]):
            assert (P256.backend(), GLS254.backend()) == (P256.backends[0], GLS254.backends[0])


def test_an_unknown_backend_is_refused_with_the_choices(monkeypatch):
    with pytest.raises(pcmm.UnsupportedError, match=r"'gpu'.*portable"), pcmm.use_backend("gpu"):
        pass
    monkeypatch.setenv("PCMM_BACKEND", "gpu")
    with pytest.raises(pcmm.UnsupportedError, match="PCMM_BACKEND"):
        P256.backend()
