"""The report that `summary` and `export` return, and its table."""

import dataclasses
import math
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from .._bundle.manifest import Manifest
from .._client.layer import ClientLayer
from .._display.progress import ProgressBar
from .._display.terminal import format_bytes, format_count, format_seconds, format_table, inert
from .._plan.matrix import Matrix

_NAME_WIDTH = 48
_NAMES_SHOWN = 4


@dataclasses.dataclass(frozen=True)
class LayerReport:
    """One encrypted layer. What depends on an input is None if the report was made without one.

    With an input, `additions` counts all the ciphertext additions of the forward pass; without,
    those for one row or patch. `error` is the relative L2 distance between the layer's output
    and the float layer's, on the same input. `sent` and `received` are the key holder's view.
    """

    name: str
    weight_shape: tuple[int, ...]
    weight_bits: int
    activation_bits: int
    method: str | None
    additions: int | None
    input_shape: tuple[int, ...] | None = None
    output_shape: tuple[int, ...] | None = None
    rounds: int | None = None
    bytes_sent: int | None = None
    bytes_received: int | None = None
    error: float | None = None


@dataclasses.dataclass(frozen=True)
class CompactCost:
    """A forward pass once all its layers are set up, and that set-up. The seconds are estimates."""

    seconds: float
    bytes_sent: int
    bytes_received: int
    set_up_seconds: float
    set_up_bytes: int
    calls_to_repay: int | None


@dataclasses.dataclass(frozen=True)
class Totals:
    """One forward pass on ordinary ciphertexts. The seconds are estimates for this machine."""

    additions: int
    rounds: int
    bytes_sent: int
    bytes_received: int
    encrypted_macs: int
    plain_macs: int
    encrypt_seconds: float
    evaluate_seconds: float
    decrypt_seconds: float
    backend: str
    threads: int
    compact: CompactCost | None = None

    @property
    def estimated_seconds(self) -> float:
        return self.encrypt_seconds + self.evaluate_seconds + self.decrypt_seconds

    @property
    def encrypted_share(self) -> float:
        """The share of the model's multiply-accumulates that is done on ciphertexts."""
        return self.encrypted_macs / max(self.encrypted_macs + self.plain_macs, 1)


class Report:
    """What is encrypted in a model and at what cost. Print it for a table.

    Attributes:
        layers: The encrypted layers. With an input, those that ran, in the order of running.
        plain: The names of the modules and parameters that have weights and are not encrypted.
        exposed: For each encrypted layer of a bundle whose weights the client needs for another
            purpose, such as a tied embedding, the client's tensor that holds them.
        unused: The names of converted layers that the input did not reach.
        totals: The cost of the forward pass, or None if there was no input.
    """

    def __init__(
        self,
        layers: Sequence[LayerReport],
        plain: Mapping[str, str],
        *,
        exposed: Mapping[str, str] | None = None,
        unused: Sequence[str] = (),
        totals: Totals | None = None,
    ) -> None:
        self.layers = list(layers)
        self.plain = list(plain)
        self.exposed = dict(exposed or {})
        self.unused = list(unused)
        self.totals = totals
        self._kinds = dict(plain)

    def to_dict(self) -> dict[str, Any]:
        """The whole report, in types that `json.dumps` takes."""

        def as_json(layer: LayerReport) -> dict[str, Any]:
            return {k: list(v) if isinstance(v, tuple) else v for k, v in vars(layer).items()}

        totals = self.totals and dataclasses.asdict(self.totals) | {
            "estimated_seconds": self.totals.estimated_seconds,
            "encrypted_share": self.totals.encrypted_share,
        }
        return {
            "layers": [as_json(layer) for layer in self.layers],
            "plain": list(self.plain),
            "exposed": dict(self.exposed),
            "unused": list(self.unused),
            "totals": totals,
        }

    def __repr__(self) -> str:
        if self.totals is None:
            lines = [self._static_table(), ""]
        else:
            lines = [self._table(self.totals), "", *_cost_lines(self.totals)]
        if self.unused:
            lines += _paragraph("Not run", _some(self.unused))
        for index, (layer, tensor) in enumerate(self.exposed.items()):
            text = f"{_some([layer])}: the client needs its weights too, as {_some([tensor])}"
            lines += _paragraph("" if index else "Tied", text)
        by_kind = defaultdict(list)
        for name in self.plain:
            by_kind[self._kinds.get(name, "Module")].append(name)
        for index, (kind, names) in enumerate(by_kind.items()):
            text = f"{len(names)} {inert(kind, limit=_NAME_WIDTH)}: {_some(names)}"
            lines += _paragraph("" if index else "Stays plain", text)
        return "\n".join(lines if by_kind else [*lines, *_paragraph("Stays plain", "no weights")])

    def _static_table(self) -> str:
        rows = [
            [*_first_cells(layer, _shape(layer.weight_shape)), _count(layer.additions)]
            for layer in self.layers
        ]
        header = ("layer", "weight", "bits", "method", "additions a row or patch")
        return format_table(header, rows, align="<<<<")

    def _table(self, totals: Totals) -> str:
        def costs(part: LayerReport | Totals) -> list[str]:
            sizes = (part.bytes_sent, part.bytes_received)
            return [_count(part.additions), *(format_bytes(size or 0) for size in sizes)]

        rows = [
            [
                *_first_cells(layer, f"{_shape(layer.input_shape)} > {_shape(layer.output_shape)}"),
                *costs(layer),
                "-" if layer.error is None else f"{layer.error:.2%}",
            ]
            for layer in self.layers
        ]
        header = ("layer", "shape", "bits", "method", "additions", "sent", "received", "error")
        footer = ("total", "", "", "", *costs(totals), "")
        return format_table(header, rows, align="<<<<", footer=footer)


def _shape(shape: Sequence[int] | None) -> str:
    return "x".join(map(str, shape or ()))


def _count(count: int | None) -> str:
    return "-" if count is None else format_count(count)


def _first_cells(layer: LayerReport, shape: str) -> list[str]:
    bits = f"{layer.weight_bits}/{layer.activation_bits}"
    return [inert(layer.name, limit=_NAME_WIDTH), shape, bits, layer.method or "-"]


def _some(names: Sequence[str]) -> str:
    shown = ", ".join(inert(name, limit=_NAME_WIDTH) for name in names[:_NAMES_SHOWN])
    return shown + (f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else "")


def _paragraph(title: str, text: str) -> list[str]:
    indents = {"initial_indent": title.ljust(16), "subsequent_indent": " " * 18}
    return textwrap.wrap(text, 100, **indents)  # type: ignore[arg-type]


def _cost_lines(totals: Totals) -> list[str]:
    threads = f"{totals.threads} thread{'s' if totals.threads > 1 else ''}"
    time = (
        f"{format_seconds(totals.estimated_seconds)} on {totals.backend}, {threads} "
        f"(encrypt {format_seconds(totals.encrypt_seconds)}, "
        f"evaluate {format_seconds(totals.evaluate_seconds)}, "
        f"decrypt {format_seconds(totals.decrypt_seconds)})"
    )
    # Rounded down, so that 100% is never shown while anything is plain.
    share = (
        f"{math.floor(totals.encrypted_share * 1000) / 1000:.1%} of "
        f"{format_count(totals.encrypted_macs + totals.plain_macs)} multiply-accumulates"
    )
    return [
        *_paragraph("Rounds", str(totals.rounds)),
        *_paragraph("Estimated time", time),
        *(_compact_lines(totals.compact) if totals.compact else []),
        *_paragraph("Encrypted", share),
    ]


def _compact_lines(cost: CompactCost) -> list[str]:
    calls = cost.calls_to_repay
    repaid = f"repaid by {calls:,} such call{'s' * (calls != 1)}" if calls else "never repaid"
    size = format_bytes(cost.bytes_sent + cost.bytes_received)
    set_up = f"{format_seconds(cost.set_up_seconds)} and {format_bytes(cost.set_up_bytes)}"
    return [
        *_paragraph("Once compact", f"{format_seconds(cost.seconds)} and {size} a call"),
        *_paragraph("Its set-up", f"{set_up}, {repaid}"),
    ]


def layer_report(layer: ClientLayer, matrix: Matrix | None) -> LayerReport:
    """What can be said of a layer with no input."""
    return LayerReport(
        layer.name,
        tuple(layer.geometry.weight_shape),
        layer.weight_bits,
        layer.activation_bits,
        None if matrix is None else matrix.planner,
        None if matrix is None else matrix.additions,
    )


def describe(layers: Sequence[ClientLayer], plain: Mapping[str, str]) -> Report:
    """The report on a model with no input. `plain` gives the kind of each plain part, by name."""
    reports = []
    with ProgressBar("Planning", len(layers), unit="layers") as bar:
        for layer in layers:
            kernel = layer.link.kernels.get(layer.name)
            reports.append(layer_report(layer, kernel.matrix.planned() if kernel else None))
            bar.advance()
    return Report(reports, plain)


def bundle_report(manifest: Manifest) -> Report:
    layers = [
        LayerReport(
            layer.name,
            layer.geometry.weight_shape,
            layer.weight_bits,
            layer.activation_bits,
            layer.method,
            layer.additions,
        )
        for layer in manifest.layers.values()
    ]
    return Report(layers, manifest.plain, exposed=manifest.exposed)
