"""Bundles: a model cut into a server half, which has the weights, and a client half."""
