"""Uses the built extension on an emulated CPU with no AVX, where a stray instruction traps."""

import numpy as np

from pcmm_torch import _native

assert _native.backends()[0] == "portable", _native.backends()
job, generator = _native.Job("portable", 2), _native.BaseTable("portable")
secret = bytes(range(32))
public = _native.multiply_base(job, generator, np.frombuffer(secret, np.uint8))
key, logs = _native.BaseTable("portable", public), _native.LogTable(job, generator, 8)
weights = np.random.default_rng(0).integers(-127, 128, (40, 40))
values = np.arange(40)
sent = _native.encode(_native.encrypt(job, generator, key, values, 40))
layout = 2 * np.arange(40), np.arange(2)
for method in ("auto", "cussen", "schoolbook"):
    program, _ = _native.Program.from_dense(weights, method)
    result = np.empty((40, 2, 8), np.uint64)
    program.run(job, _native.decode(job, sent), *layout, result, *layout)
    result = _native.rerandomize(job, generator, key, result)
    assert (_native.decrypt(job, generator, logs, secret, result, 2**17) == weights @ values).all()
print("the extension runs with no AVX")
