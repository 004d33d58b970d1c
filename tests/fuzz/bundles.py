"""Fuzz targets for a bundle's manifest and its halves."""

import hashlib
import json

import torch
from torch import nn

import pcmm_torch as pcmm

from .mutation import mutate_container, mutate_manifest, seal_manifest
from .target import Target

INPUT = torch.linspace(-1, 1, 18).reshape(1, 2, 3, 3)


def network():
    """One layer of each geometry."""
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(2, 2, 2, padding=1, groups=2, padding_mode="reflect"),
        nn.ConvTranspose2d(2, 1, 2, stride=(2, 1)),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(4, 2),
    )


def export(folder):
    pcmm.export(pcmm.convert(network(), weight_bits=4, activation_bits=4), folder / "bundle")
    return folder / "bundle"


class Manifests(Target):
    """A bundle that loads gives the same result encrypted as simulated."""

    mutate = staticmethod(mutate_manifest)

    def __init__(self, folder):
        super().__init__(folder)
        self.bundle, self.model, self.key = export(folder), network(), pcmm.SecretKey.generate()
        self.seeds = [(self.bundle / "manifest.json").read_bytes()]

    def check(self, data):
        (self.bundle / "manifest.json").write_bytes(data)
        simulated = pcmm.load(self.bundle, model=self.model, key=self.key, simulate=True)
        private = pcmm.load(self.bundle, model=self.model, key=self.key)
        torch.testing.assert_close(private(INPUT), simulated(INPUT), rtol=0, atol=0, equal_nan=True)


class Halves(Manifests):
    """The same, with a changed half that the manifest vouches for."""

    mutate = staticmethod(mutate_container)

    def __init__(self, folder):
        super().__init__(folder)
        self.manifest = json.loads(self.seeds[0])
        self.paths = {name: self.bundle / f"{name}.safetensors" for name in ("client", "server")}
        self.halves = {name: path.read_bytes() for name, path in self.paths.items()}
        self.seeds = list(self.halves.values())

    def check(self, data):
        changed = "server" if b"pcmm.server" in data else "client"
        for name, half in (self.halves | {changed: data}).items():
            self.paths[name].write_bytes(half)
            self.manifest[name] = {"size": len(half), "sha256": hashlib.sha256(half).hexdigest()}
        super().check(seal_manifest(self.manifest))
