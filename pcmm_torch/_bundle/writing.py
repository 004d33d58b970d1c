"""Writes a bundle, whichever kind of model it was cut from."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from .._client.layer import ClientLayer
from .._display.progress import ProgressBar
from .._elgamal.points import MAX_BOUND
from .._io.container import StrPath, write_atomically
from .._io.limits import check_limit
from .._scheme.scheme import EC_ELGAMAL, SCHEMES
from .._summary.report import planned
from .._tensor.plan import Plan
from .folder import describe_half, drafting
from .manifest import CLIENT_NAMES, MANIFEST_NAME, SERVER_NAME, LayerFacts, Manifest, power_of_two
from .server_half import write_plans


@dataclasses.dataclass(frozen=True)
class Cut:
    """A model in two parts: `layers`, whose kernels are at hand, and what `write_client` writes.

    `input_bounds` has the layers whose inputs come already rounded, to a range of their own.
    The other fields are the manifest's.
    """

    source: str
    layers: Sequence[ClientLayer]
    write_client: Callable[[Path], object]
    plain: Mapping[str, str]
    exposed: Mapping[str, str]
    input_bounds: Mapping[str, int] = dataclasses.field(default_factory=dict)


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


def _compile(cut: Cut) -> tuple[list[LayerFacts], list[Plan]]:
    layers: list[LayerFacts] = []
    plans: list[Plan] = []
    positions: dict[int, int] = {}  # by the identity of a matrix, which tied layers share
    with ProgressBar("Planning", len(cut.layers), unit="layers") as bar:
        for layer in cut.layers:
            bar.note(layer.name)
            kernel = layer.link.kernels[layer.name]
            position = positions.setdefault(id(kernel._matrix), len(plans))
            if position == len(plans):
                plans.append(planned(layer).plan)
            bound = cut.input_bounds.get(layer.name, layer.input_bound)
            layers.append(
                LayerFacts(
                    layer.name,
                    layer.geometry,
                    layer.weight_bits,
                    layer.activation_bits,
                    bound,
                    power_of_two(kernel.gain * bound),
                    position,
                    plans[position].method,
                    plans[position].additions,
                )
            )
            bar.advance()
    return layers, plans
