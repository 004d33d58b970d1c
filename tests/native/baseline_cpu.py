"""Uses the built extension on an emulated CPU with no AVX, where a stray instruction traps."""

import numpy as np

from pcmm_torch import _native


def round_trip(backend):
    job, generator = _native.Job(backend, 2), _native.BaseTable(backend)
    secret = bytes(range(32))
    public = _native.multiply_base(job, generator, np.frombuffer(secret, np.uint8))
    key, logs = _native.BaseTable(backend, public), _native.LogTable(job, generator, 8)
    weights = np.random.default_rng(0).integers(-127, 128, (40, 40))
    values = np.arange(40)
    sent = _native.encode(job, _native.encrypt(job, generator, key, values, 40))
    layout = 2 * np.arange(40), np.arange(2)
    for method in ("auto", "cussen", "schoolbook"):
        program, _ = _native.Program.from_dense(weights, method)
        result = np.empty((40, 2, 8), np.uint64)
        program.run(job, _native.decode(job, sent), *layout, result, *layout)
        result = _native.rerandomize(job, generator, key, result)
        found = _native.decrypt(job, generator, logs, secret, result, 2**17)
        assert (found == weights @ values).all()


for curve, backend in (("p256", "portable"), ("gls254", "gls254-portable")):
    assert _native.backends(curve)[0] == backend, _native.backends(curve)
    round_trip(backend)
print("the extension runs with no AVX")
