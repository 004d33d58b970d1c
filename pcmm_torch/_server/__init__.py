"""A bundle's server half behind HTTP. See docs/serving.md and docs/formats.md."""
