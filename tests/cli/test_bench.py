"""`pcmm bench`, and the measuring that it shares with the benchmarks."""

import json

import pytest
import torch

import pcmm_torch as pcmm
from pcmm_torch.cli import main
from pcmm_torch.cli.bench import workloads
from pcmm_torch.cli.bench.elgamal import ElGamal
from pcmm_torch.cli.bench.survey import Product
from pcmm_torch.cli.bench.workloads import WORKLOADS, measure, signed_weights
from pcmm_torch.cli.commands import bench


@pytest.fixture
def clock(monkeypatch):
    """A clock that moves only when told to."""

    class Clock:
        now = 0.0

        def advance(self, seconds):
            self.now += seconds

    clock = Clock()
    monkeypatch.setattr("time.perf_counter", lambda: clock.now)
    return clock


def test_bench_reports_every_backend_workload_and_size(capsys):
    threads = torch.get_num_threads()
    try:
        assert main(["bench", "--seconds", "1", "--json"]) == 0
    finally:
        torch.set_num_threads(threads)
    results = json.loads(capsys.readouterr().out)
    assert list(results["point_addition_seconds"]) == pcmm.backends()
    assert list(results["workloads"]) == list(WORKLOADS)
    layer = results["workloads"]["layer"]
    assert layer["up_bytes"] == pytest.approx(784 * 33, rel=0.02)
    assert min(layer["set_up_seconds"], layer["ordinary_seconds"]) > 0
    on_gls254 = results["curves"]["gls254"]["point_addition_seconds"]
    assert list(on_gls254) == pcmm.backends(curve="gls254")
    assert layer["seconds_by_curve"]["p256"] == layer["total_seconds"]
    layer["seconds_by_curve"] = {"p256": 0.005, "gls254": 0.002}
    assert " 2.5×" in bench._describe(results)
    assert "calls that repay it" in bench._describe(results)
    assert {row["n"]: row["paper_pi5_seconds"] for row in results["paper"]}[128] == 20.96
    results["paper"][-1]["extrapolated"] = True
    assert "512 *" in bench._describe(results)


def test_a_wrong_result_stops_a_measurement():
    class OffByOne(ElGamal):
        def decrypt(self, reply):
            return super().decrypt(reply) + 1

    with pytest.raises(ArithmeticError, match="OffByOne is off by 1"):
        measure(OffByOne, (2, 3, 1), budget=0)
    product = Product(signed_weights(2, 3), 1)
    product.plan = pcmm.Plan.compile(-signed_weights(2, 3))
    with pytest.raises(ArithmeticError, match="is wrong"):
        product.seconds(0)


def test_a_part_is_scaled_to_what_the_whole_would_cost(clock):
    class Linear(ElGamal):
        def __init__(self, weights, columns):
            super().__init__(weights, columns)
            self.work = weights.size * columns

        def encrypt(self, values):
            clock.advance(values.size)
            return super().encrypt(values)

        def multiply(self, received):
            clock.advance(self.work)
            return super().multiply(received)

        def decrypt(self, reply):
            result = super().decrypt(reply)
            clock.advance(result.size)
            return result

    for part in (None, (3, 2, 1)):
        cost = measure(Linear, (6, 10, 7), part=part, budget=0)
        assert (cost.encrypt_seconds, cost.evaluate_seconds, cost.decrypt_seconds) == (70, 420, 42)
        assert cost.extrapolated == (part is not None)


def test_a_nested_phase_is_counted_once(clock):
    watch = workloads.Stopwatch()
    for _ in range(2):
        with watch("outer"):
            clock.advance(1)
            with watch("inner"):
                clock.advance(10)
    assert watch.seconds == {"outer": 2, "inner": 20}


@pytest.mark.parametrize(("durations", "median"), [([8, 1, 2, 30], 2), ([50], 50)])
def test_the_first_call_counts_only_when_it_is_the_only_one(clock, durations, median):
    remaining = iter(durations)
    assert workloads.median_seconds(lambda: clock.advance(next(remaining)), budget=20) == median
