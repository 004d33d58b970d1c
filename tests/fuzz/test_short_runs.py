"""A few hundred seeded mutations of each parser's input. `python -m tests.fuzz` runs for longer."""

import random

import pytest

from .catalogue import TARGETS, target_class
from .target import LIMITS, Target

ROUNDS = {"manifests": 200, "halves": 150, "requests": 200, "tables": 3000}
ROUNDS |= {"replies": 80, "compact": 200, "graphs": 100}
NEEDS = {"replies": "fastapi", "graphs": "onnx", "requests": "fastapi", "arrays": "scipy"}


@pytest.mark.parametrize("name", TARGETS)
def test_a_changed_input_is_refused_or_gives_a_right_result(name, tmp_path, monkeypatch):
    pytest.importorskip(NEEDS.get(name, "numpy"))
    for variable, value in LIMITS.items():
        monkeypatch.setenv(variable, value)
    rng, outcomes = random.Random(0), set()
    with target_class(name)(tmp_path) as target:
        corpus = list(target.seeds)
        assert all(map(target.accepts, corpus))
        for _ in range(ROUNDS.get(name, 600)):
            data = target.mutate(rng.choice(corpus), rng)
            try:
                accepted = target.accepts(data)
            except Exception as error:
                (tmp_path / "fault").write_bytes(data)
                error.add_note(f"The input is in {tmp_path / 'fault'}")
                raise
            if data not in corpus:
                outcomes.add(accepted)
                corpus += [data] * accepted
    assert outcomes == {True, False}, "the mutations must get past the digests, and be refused too"


def test_an_error_that_the_package_did_not_word_is_a_fault():
    class Careless(Target):
        mutate = None
        check = staticmethod(int)

    with pytest.raises(ValueError, match="invalid literal"):
        Careless(None).accepts(b"x")
