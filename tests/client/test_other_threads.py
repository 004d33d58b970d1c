"""A pass leaves numpy's threads asleep. Once woken they spin, on cores that the product needs."""

import os
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import pcmm_torch as pcmm
from tests.isolation import isolated, linux_only


def switches_once_asleep():
    """How often each thread but this one has left a core."""
    tasks = [task for task in Path("/proc/self/task").iterdir() if task.name != str(os.getpid())]
    while not all("State:\tS" in (task / "status").read_text() for task in tasks):
        time.sleep(0.01)
    return [(task / "status").read_text().split("voluntary_ctxt_switches")[1:] for task in tasks]


def pass_wakes_no_thread(groups):
    torch.set_num_threads(1)
    private = pcmm.convert(nn.Sequential(nn.Conv1d(2, 2, 1, groups=int(groups))))
    x = torch.rand(1, 2, 10_000)  # OpenBLAS shares out a dot product of over 10,000 values
    private(x)
    before = switches_once_asleep()
    private(x)
    assert switches_once_asleep() == before


@linux_only
@pytest.mark.parametrize("groups", [1, 2])
def test_a_pass_on_one_thread_wakes_no_other(groups):
    isolated(pass_wakes_no_thread, groups)
