"""Writes a bundle, whichever kind of model it was cut from."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from .._display.progress import ProgressBar
from .._elgamal.points import MAX_BOUND
from .._io.atomic import StrPath, write_atomically
from .._io.limits import check_limit, power_of_two
from .._io.plain import Floats
from .._plan.geometry import Array, Geometry
from .._plan.kernel import Kernel
from .._plan.limbs import WHOLE, Limbs
from .._plan.matrix import Matrix
from .._scheme.scheme import EC_ELGAMAL, SCHEMES
from .folder import describe_half, drafting
from .manifest import CLIENT_NAMES, MANIFEST_NAME, SERVER_NAME, LayerFacts, Manifest
from .server_half import write_plans

CLIENT_VERSION = 2


class WholeLayer(NamedTuple):
    """A layer before it is shared out: the server's integers, and the client's scales.

    With limbs, `kernel` and `input_bound` are those of the limbs, as the server knows no others.
    """

    name: str
    kernel: Kernel
    scale: Floats
    weight_bits: int
    activation_bits: int
    input_bound: int
    extras: Mapping[str, Array] = MappingProxyType({})
    """Other arrays for the client half, by kind. A client ignores the kinds it does not know."""

    @property
    def weight_limbs(self) -> Limbs:
        return Limbs(*self.extras["limbs"][:2].tolist()) if "limbs" in self.extras else WHOLE

    @property
    def geometry(self) -> Geometry:
        return self.weight_limbs.narrowed(self.kernel.geometry)


def client_version(extras: Iterable[Collection[str]]) -> int:
    """For a client half whose layers have these kinds of array. Version 1 would ignore two."""
    return CLIENT_VERSION if any({"balance", "limbs"} & {*kinds} for kinds in extras) else 1


class Cut(NamedTuple):
    """A model as `layers` and what `write_client` writes. The other fields are the manifest's."""

    source: str
    layers: Sequence[WholeLayer]
    write_client: Callable[[Path], object]
    plain: Mapping[str, str]
    exposed: Mapping[str, str]


def write_bundle(cut: Cut, folder: StrPath, overwrite: bool) -> Manifest:
    check_limit("max_layers", len(cut.layers), f"the model has {len(cut.layers)} layers")
    layers, plans = _compile(cut)
    fits_curve = all(layer.output_bound <= MAX_BOUND for layer in layers)
    with drafting(folder, overwrite) as draft:
        server, client = draft / SERVER_NAME, draft / CLIENT_NAMES[cut.source]
        cut.write_client(client)
        write_plans(server, plans)
        manifest = Manifest(
            cut.source,
            tuple(scheme for scheme in SCHEMES if fits_curve or scheme != EC_ELGAMAL),
            {layer.name: layer for layer in layers},
            cut.plain,
            cut.exposed,
            describe_half(server),
            describe_half(client),
        )
        write_atomically(draft / MANIFEST_NAME, [manifest.to_bytes()])
    return manifest


def _compile(cut: Cut) -> tuple[list[LayerFacts], list[Matrix]]:
    layers: list[LayerFacts] = []
    plans: list[Matrix] = []
    positions: dict[int, int] = {}  # by the identity of a matrix, which tied layers share
    with ProgressBar("Planning", len(cut.layers), unit="layers") as bar:
        for layer in cut.layers:
            bar.note(layer.name)
            kernel = layer.kernel
            position = positions.setdefault(id(kernel.matrix), len(plans))
            if position == len(plans):
                plans.append(kernel.matrix.planned())
            layers.append(
                LayerFacts(
                    layer.name,
                    kernel.geometry,
                    layer.weight_bits,
                    layer.activation_bits,
                    layer.input_bound,
                    power_of_two(kernel.gain * layer.input_bound),
                    position,
                    plans[position].planner,
                    plans[position].additions,
                )
            )
            bar.advance()
    return layers, plans
