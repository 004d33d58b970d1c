"""Ctrl-C during a long call, and a full disk or a kill during a save."""

import errno
import os
import resource
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import pcmm_torch as pcmm
from tests.isolation import isolated, linux_only

KEY = pcmm.SecretKey.generate()


def interrupt(native_call, call):
    """Press Ctrl-C once `call` is at work in the C++ core, under the function `native_call`.

    The function must then end by the interrupt, and not by finishing its work first: each call here
    has minutes of it.
    """
    main = threading.get_ident()

    def press():
        seen = 0
        while seen < 5:
            time.sleep(0.02)
            seen = seen + 1 if sys._current_frames()[main].f_code.co_name == native_call else 0
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        call()


def interrupt_long_calls():
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))  # ends a call that ignores the interrupt
    torch.set_num_threads(2)
    x, w = torch.randint(-7, 8, (300, 1)), torch.randint(-(2**30), 2**30, (300, 300))
    enc, plan = KEY.public_key.encrypt(x, max_abs=7), pcmm.Plan.compile(w // 4, method="schoolbook")
    far = KEY.public_key.encrypt([5], max_abs=2**40)
    interrupt("run", lambda: plan @ enc.expand(300, 4000))
    interrupt("decrypt", lambda: KEY.decrypt(far.expand(30_000)))
    assert KEY.decrypt(far).item() == 5
    assert torch.equal(KEY.decrypt((plan @ enc)[:3]), w[:3] // 4 @ x)


def test_ctrl_c_stops_a_long_call_and_leaves_the_library_usable():
    isolated(interrupt_long_calls)


def test_an_error_in_a_progress_callback_stops_the_product_and_harms_nothing():
    w = torch.randint(-127, 128, (50, 50))
    plan, enc = pcmm.Plan.compile(w), KEY.public_key.encrypt(np.ones((50, 20), np.int8))
    with pytest.raises(ZeroDivisionError):
        plan.matmul(enc, progress=lambda done, total: done / 0)
    assert torch.equal(KEY.decrypt(plan @ enc)[:, 0], w.sum(1))


def savers():
    """For each kind of file, a function that writes a new one over what is there."""
    yield lambda path: pcmm.SecretKey.generate().save(path, overwrite=True)
    yield pcmm.SecretKey.generate().public_key.save
    yield KEY.public_key.encrypt(torch.rand(99), max_abs=1.0).save
    yield pcmm.Plan.compile(torch.randint(-9, 9, (9, 9))).save
    model = pcmm.convert(torch.nn.Sequential(torch.nn.Linear(9, 9)))
    yield lambda path: pcmm.export(model, path, overwrite=True)


def content(path):
    return {f.name: f.read_bytes() for f in path.iterdir()} if path.is_dir() else path.read_bytes()


def status_with_room_for(size, save, path, on_overflow):
    """Save in a child whose files cannot pass `size` bytes, and return its exit status."""
    if not (child := os.fork()):
        signal.signal(signal.SIGXFSZ, on_overflow)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
        try:
            save(path)
        except OSError as error:
            os._exit(error.errno)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def fail_while_saving(folder):
    torch.set_num_threads(1)
    for index, (first, second) in enumerate(zip(savers(), savers(), strict=True)):
        path = Path(folder, str(index), "file")
        path.parent.mkdir()
        first(path)
        old = content(path)
        for size in (0, 100):  # a write fails, as on a full disk
            assert status_with_room_for(size, second, path, signal.SIG_IGN) == errno.EFBIG
            assert content(path) == old
            assert list(path.parent.iterdir()) == [path]
        for size in (0, 100):  # the process is killed in the middle of a write
            assert status_with_room_for(size, second, path, signal.SIG_DFL) == -signal.SIGXFSZ
            assert content(path) == old
        second(path)
        assert content(path) != old
    assert not any(draft.stat().st_mode & 0o077 for draft in Path(folder, "0").iterdir())


@linux_only
def test_a_full_disk_or_a_kill_during_a_save_leaves_the_old_file_whole(tmp_path):
    isolated(fail_while_saving, tmp_path)
