"""Writes a bundle, whichever kind of model it was cut from."""

from collections.abc import Sequence

from .._bundle.folder import describe_half, drafting, write_plans
from .._bundle.manifest import CLIENT_NAMES, MANIFEST_NAME, SERVER_NAME, LayerFacts, Manifest
from .._client.layers import Layer
from .._elgamal.compact import image_hashes
from .._elgamal.points import MAX_BOUND
from .._errors import UnsupportedError
from .._io.files import StrPath, write_atomically
from .._io.limits import check_limit, power_of_two
from .._io.terminal import ProgressBar, escape
from .._plan.kernel import Kernel
from .._plan.matrix import Matrix
from .._plan.scheme import SCHEMES, is_elgamal
from .draft import RoundedModel


def write(model: RoundedModel, folder: StrPath, *, overwrite: bool, commit: bool) -> Manifest:
    check_limit("max_layers", len(model.layers), f"the model has {len(model.layers)} layers")
    facts, plans = _planned(model.layers)
    arrays = {layer.name: layer.arrays() for layer in model.layers}
    images = {}
    if commit:
        kernels = {name: Kernel.from_matrix(f.geometry, plans[f.plan]) for name, f in facts.items()}
        images = {name: image_hashes(kernel) for name, kernel in kernels.items()}
    fits_curve = all(layer.output_bound <= MAX_BOUND for layer in facts.values())
    with drafting(folder, overwrite) as draft:
        server, client = draft / SERVER_NAME, draft / CLIENT_NAMES[model.source]
        model.write_client(client, arrays)
        write_plans(server, plans)
        manifest = Manifest(
            model.source,
            tuple(scheme for scheme in SCHEMES if fits_curve or not is_elgamal(scheme)),
            facts,
            model.plain,
            model.exposed,
            describe_half(server),
            describe_half(client),
        ).with_images(images)
        write_atomically(draft / MANIFEST_NAME, [manifest.to_bytes()])
    return manifest


def _planned(layers: Sequence[Layer]) -> tuple[dict[str, LayerFacts], list[Matrix]]:
    """With limbs, the facts are those of the limbs, as the server knows no others."""
    facts: dict[str, LayerFacts] = {}
    plans: list[Matrix] = []
    positions: dict[int, int] = {}  # by the identity of a matrix, which tied layers share
    with ProgressBar("Planning", len(layers), unit="layers") as bar:
        for layer in layers:
            bar.note(layer.name)
            if (kernel := layer.kernel) is None:
                raise UnsupportedError(
                    f"only the evaluator has the weights of layer '{escape(layer.name)}'. Export "
                    "the model that convert returned."
                )
            if layer.name in facts:
                raise ValueError(
                    f"the model has two layers named '{escape(layer.name)}', from separate calls "
                    "of convert. Convert the whole model in one call."
                )
            position = positions.setdefault(id(kernel.matrix), len(plans))
            if position == len(plans):
                plans.append(kernel.matrix.planned())
            facts[layer.name] = LayerFacts(
                layer.name,
                kernel.geometry,
                layer.weight_bits,
                layer.activation_bits,
                layer.request_bound,
                power_of_two(kernel.gain * layer.request_bound),
                position,
                plans[position].planner,
                plans[position].additions,
            )
            bar.advance()
    return facts, plans
