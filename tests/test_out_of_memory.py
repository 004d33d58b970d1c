"""Every kind of call, under a cap on memory that rises until the call succeeds."""

import pytest
import torch
import torch.nn.functional as F

import pcmm_torch as pcmm
from tests.isolation import isolated, linux_only, memory_cap

KEY = pcmm.SecretKey.generate()


def exhaust_memory(threads):
    torch.set_num_threads(int(threads))
    x, w = torch.randint(-9, 10, (200, 200)), torch.randint(-127, 128, (200, 200))
    enc, plan = KEY.public_key.encrypt(x, max_abs=9), pcmm.Plan.compile(w[:20])
    data, far, weights = (
        enc.to_bytes(),
        KEY.public_key.encrypt([1, 2], max_abs=2**36),
        w.repeat(2, 2).numpy(),
    )
    for name, call in {
        "encrypt": lambda: KEY.public_key.encrypt(x, max_abs=9),
        "compile": lambda: pcmm.Plan.compile(weights),
        "multiply": lambda: plan @ enc,
        "move": lambda: F.pad(enc, (200, 200)),
        "write": (-enc).to_bytes,
        "read": lambda: pcmm.EncryptedTensor.from_bytes(data),
        "decrypt": lambda: KEY.decrypt(far),
    }.items():
        spare, failures = 0, 0
        while True:  # each cap makes a later allocation the one that fails
            try:
                with memory_cap(spare):
                    call()
                break
            except MemoryError:
                spare, failures = spare * 5 // 4 + 2**16, failures + 1
        assert failures, f"{name} never ran out of memory"
    assert torch.equal(KEY.decrypt(plan @ enc), w[:20] @ x)


@linux_only
@pytest.mark.parametrize("threads", [1, 4])
def test_running_out_of_memory_is_a_memory_error_and_harms_nothing(threads, monkeypatch):
    # glibc then gives freed memory back at once, and holds none in reserve for threads.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "65536")
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    isolated(exhaust_memory, threads)
