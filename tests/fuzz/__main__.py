"""Fuzzes the parsers with atheris, guided by coverage: python -m tests.fuzz [TARGET...]

A fault is a wrong result, an error that the package did not word, a warning, a crash, or an input
that takes over 10 seconds or 2 GB. Each kind is saved with its traceback, and the run goes on.
"""

import argparse
import collections
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

from tests.isolation import memory_cap

from .catalogue import TARGETS, target_class

SLOW_SECONDS = 10
SPARE_MEMORY = 2**31


class TooSlow(BaseException):
    """Not an `Exception`, so that no parser can mistake it for one of its own."""


def give_up(signal_number, frame):
    raise TooSlow


def fuzz(name, seconds, faults, folder):
    """Never returns, as libFuzzer does not."""
    import atheris

    with atheris.instrument_imports(include=["pcmm_torch"]):
        from .target import LIMITS, PACKAGE

        os.environ.update(LIMITS, ORT_DISABLE_TELEMETRY="1")
        warnings.simplefilter("ignore")
        target = target_class(name)(folder)
        assert all(map(target.accepts, target.seeds))
    warnings.simplefilter("error")
    (folder / "corpus").mkdir()
    for index, seed in enumerate(target.seeds):
        (folder / "corpus" / str(index)).write_bytes(seed)
    signal.signal(signal.SIGPROF, give_up)
    counts, kinds = {True: 0, False: 0}, set()
    spent, last, first_cpu = 0.0, time.monotonic(), time.process_time()

    lately = collections.deque(target.seeds, maxlen=500)

    def save(error, data):
        frames = traceback.extract_tb(error.__traceback__)
        place = ([f for f in frames if f.filename.startswith(str(PACKAGE))] or frames)[-1]
        kind = f"{name}-{type(error).__name__}-{Path(place.filename).stem}-{place.lineno}"
        if kind not in kinds:
            kinds.add(kind)
            (faults / kind).write_bytes(data)
            (faults / f"{kind}.txt").write_text(traceback.format_exc(), errors="replace")
            print(f"fault: {faults / kind}", flush=True)

    def run(data):
        nonlocal spent, last
        signal.setitimer(signal.ITIMER_PROF, SLOW_SECONDS)
        try:
            counts[accepted := target.accepts(data)] += 1
            if accepted:
                lately.append(data)
        except (Exception, TooSlow) as error:
            save(error, data)
        signal.setitimer(signal.ITIMER_PROF, 0)
        now = time.monotonic()
        spent, last = spent + min(now - last, 1), now  # a suspended run does not use up its time
        if spent > seconds:
            summary = (
                f"{counts[True]} accepted, {counts[False]} refused, {len(kinds)} kinds of fault"
            )
            print(f"{name}: {summary}; {time.process_time() - first_cpu:.0f} s of CPU", flush=True)
            os._exit(bool(kinds))

    def mutate(data, most, seed):
        rng = random.Random(seed)
        if rng.random() < 0.1:  # libFuzzer's own changes, which learn from comparisons
            return atheris.Mutate(data, most)
        if rng.random() < 0.6:  # libFuzzer's corpus fills up with inputs that are refused early
            data = rng.choice(rng.choice([lately, target.seeds]))
        for _ in range(rng.choice([1, 1, 2, 4])):
            data = target.mutate(data, rng)
        return data[:most]

    options = ["-max_len=32768", "-rss_limit_mb=0", "-timeout=3600", "-verbosity=0"]
    options += [
        "-report_slow_units=3600",
        f"-artifact_prefix={faults / name}-",
        str(folder / "corpus"),
    ]
    atheris.Setup([name, *options], run, custom_mutator=mutate)
    with memory_cap(SPARE_MEMORY):
        atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=300, help="for each target")
    parser.add_argument("--faults", type=Path, default=Path("build/fuzz"), help="where they go")
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.targets) - TARGETS.keys():
        parser.error(f"no target is named {unknown.pop()!r}; choose from {', '.join(TARGETS)}")
    if options.scratch:
        fuzz(*options.targets, options.seconds, options.faults, options.scratch)
    options.faults.mkdir(parents=True, exist_ok=True)
    failed = False
    for name in options.targets or TARGETS:
        with tempfile.TemporaryDirectory() as scratch:
            settings = [f"--seconds={options.seconds}", f"--faults={options.faults}"]
            command = [sys.executable, "-m", __package__, name, *settings, f"--scratch={scratch}"]
            failed |= (
                subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}).returncode != 0
            )
    sys.exit(failed)


main()
