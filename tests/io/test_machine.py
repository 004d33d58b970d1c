"""A container's limits, as each version of control groups shows them."""

import os
import subprocess
import sys

import pytest

from pcmm_torch._io.machine import cores, memory_bytes

GB = 2**30


def machine(root, groups, files):
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        path = root / (name if name.startswith("proc") else f"sys/fs/cgroup/{name}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    return root


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)


@pytest.mark.parametrize(
    ("groups", "files", "count"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/pod/box", {"pod/cpu.max": "200000 100000", "pod/box/cpu.max": "max 100000"}, 2),
        ("0::/", {}, 64),
        (
            "3:cpu,cpuacct:/docker/unseen",
            {"cpu,cpuacct/cpu.cfs_quota_us": 400000, "cpu,cpuacct/cpu.cfs_period_us": 100000},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 64),
    ],
)
def test_cores_keep_to_the_tightest_quota(tmp_path, groups, files, count):
    assert cores(machine(tmp_path, groups, files)) == count


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/a", {"memory.max": "max", "a/memory.max": GB // 4}),
        ("4:memory:/\n3:cpu:/", {"memory/memory.limit_in_bytes": GB // 4}),
    ],
)
def test_memory_keeps_to_the_cap(tmp_path, groups, files):
    assert memory_bytes(machine(tmp_path, groups, files)) == GB // 4 < memory_bytes(tmp_path / "no")


def test_torch_sets_the_threads_once_it_is_imported():
    script = """if True:
        from pcmm_torch._io.limits import set_threads, thread_count
        assert thread_count() == 5
        set_threads(7)
        assert thread_count() == 7
        import torch
        torch.set_num_threads(3)
        assert thread_count() == 3
    """
    subprocess.run(
        [sys.executable, "-c", script], env=os.environ | {"OMP_NUM_THREADS": "5"}, check=True
    )
