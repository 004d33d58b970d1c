"""A bundle's server half behind HTTP. The ways in are `pcmm serve` and `pcmm_torch.load(url)`."""

__all__: list[str] = []
