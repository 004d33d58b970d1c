"""Setting the limits, and what happens past each."""

import threading

import pytest

import pcmm_torch as pcmm


def test_python_overrides_the_environment_in_every_thread(monkeypatch):
    default = pcmm.get_limits()["max_layers"]
    monkeypatch.setenv("PCMM_MAX_LAYERS", "2**5")
    assert pcmm.get_limits()["max_layers"] == 32 != default
    thread = threading.Thread(target=pcmm.set_limits, kwargs={"max_layers": 7})
    thread.start()
    thread.join()
    try:
        assert pcmm.get_limits()["max_layers"] == 7
    finally:
        pcmm.set_limits(max_layers=None)
    assert pcmm.get_limits()["max_layers"] == 32


@pytest.mark.parametrize("text", ["0", "-1", "1e6", "lots", "2**999"])
def test_a_variable_that_is_no_positive_integer_is_named(text, monkeypatch):
    monkeypatch.setenv("PCMM_MAX_ELEMENTS", text)
    with pytest.raises(ValueError, match="PCMM_MAX_ELEMENTS must be a positive integer"):
        pcmm.get_limits()


@pytest.mark.parametrize("bad", [{"elements": 1}, {"max_elements": 0}, {"max_elements": 1.5}])
def test_a_bad_setting_changes_nothing(bad):
    before = pcmm.get_limits()
    with pytest.raises((TypeError, ValueError), match="elements"):
        pcmm.set_limits(max_layers=3, **bad)
    assert pcmm.get_limits() == before
