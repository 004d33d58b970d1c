"""The native package, imported on first use so that all the rest works without it."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import pcmm_tfhe_native as native
else:

    class _Native:
        def __getattr__(self, name: str) -> Any:
            try:
                import pcmm_tfhe_native
            except ModuleNotFoundError:
                raise ModuleNotFoundError(
                    "pcmm_torch.tfhe needs the opt-in package pcmm_tfhe_native. Build it with "
                    "`make tfhe` in the repository, after reading its licence in docs/tfhe.md.",
                    name="pcmm_tfhe_native",
                ) from None
            return getattr(pcmm_tfhe_native, name)

    native = _Native()

__all__ = ["native"]
