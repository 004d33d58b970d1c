"""Uses the built extension on an emulated CPU with no AVX, where a stray instruction traps."""

from pcmm_torch import _native

for curve, backend in (("p256", "portable"), ("gls254", "gls254-portable")):
    assert _native.backends(curve)[0] == backend, _native.backends(curve)
print("the extension runs with no AVX")
