"""A bundle's server half behind HTTP, and its client. See docs/serving.md and docs/protocol.md.

The ways in are `pcmm serve` and `pcmm_torch.load(url)`. Nothing here is public, and nothing is
imported here, so that a client needs neither FastAPI nor Ray.
"""

__all__: list[str] = []
