"""The server half: each layer's integer weights with their compiled plan, in one file."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._display.progress import ProgressBar
from .._display.terminal import inert
from .._io.atomic import StrPath
from .._io.container import Container, write_container
from .._io.limits import power_of_two
from .._plan.kernel import Kernel
from .._plan.matrix import Matrix
from .._plan.stored import restore_plan, store_plan
from .folder import quoted, read_half
from .manifest import Manifest

FORMAT = "pcmm.server"
VERSION = 1


def write_plans(path: Path, plans: Sequence[Matrix]) -> None:
    fields: dict[str, str] = {}
    arrays: dict[str, Any] = {}
    for index, plan in enumerate(plans):
        its_fields, its_arrays = store_plan(plan, f"{index}.")
        fields |= its_fields
        arrays |= its_arrays
    write_container(path, FORMAT, VERSION, fields, arrays)


def read_kernels(folder: StrPath, manifest: Manifest, *, plans: bool = True) -> dict[str, Kernel]:
    """Each layer's kernel. Without `plans` only the weights are read, as a simulation needs."""
    origin = quoted(Path(folder, manifest.server.name))
    container = Container(read_half(folder, manifest.server), origin)
    container.expect(FORMAT, VERSION)
    matrices: dict[int, Matrix] = {}
    kernels = {}
    with ProgressBar("Loading", len(manifest.layers), unit="layers") as bar:
        for name, layer in manifest.layers.items():
            prefix, subject = f"{layer.plan}.", f"layer '{inert(name, limit=200)}'"
            if layer.plan not in matrices:
                matrices[layer.plan] = restore_plan(container, prefix, compiled=plans)
            try:
                kernels[name] = Kernel.from_matrix(layer.geometry, matrices[layer.plan])
            except ValueError as error:
                raise container.error(prefix, f"is not the plan of {subject}: {error}") from None
            if power_of_two(kernels[name].gain * layer.input_bound) != layer.output_bound:
                raise container.error(prefix, f"does not give the manifest's bound for {subject}")
            bar.advance()
    return kernels
