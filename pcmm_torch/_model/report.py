"""The report that `summary` and `export` return, and its table."""

import dataclasses
import math
import textwrap
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from .._io.terminal import escape, format_bytes, format_count, format_seconds, format_table
from .._pickles import pickled
from .draft import TIED

_NAME_WIDTH = 48
_NAMES_SHOWN = 4


@pickled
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
    balanced: bool = False
    limbs: tuple[int, int] = (1, 1)
    """The parts in which the weights and the inputs are sent, where they are too wide for one."""
    rounded_again: bool = False
    """Whether weights that the model had quantized by groups were rounded anew."""

    @property
    def queries(self) -> int:
        """How many samples of a client's own choice reveal the weights, at most."""
        return self.weight_shape[1] if len(self.weight_shape) == 2 else 1


# What may have been done to a layer, in words for a reader who has not met the option.
_TREATMENTS: list[tuple[str, Callable[[LayerReport], bool], str]] = [
    (
        "Units evened",
        lambda layer: layer.balanced,
        "features are rescaled before rounding, as they seem to be in different units. The client "
        "learns the rough size of each one's weights",
    ),
    (
        "Sent in parts",
        lambda layer: max(layer.limbs) > 1,
        "wide numbers take several ciphertexts, which costs time and no accuracy",
    ),
    (
        "Rounded again",
        lambda layer: layer.rounded_again,
        "the model's own integer weights had a scale for each group, and now have one to an output",
    ),
]


@pickled
@dataclasses.dataclass(frozen=True)
class CompactCost:
    """A forward pass once all its layers are set up, and that set-up. The seconds are estimates."""

    seconds: float
    bytes_sent: int
    bytes_received: int
    set_up_seconds: float
    set_up_bytes: int
    calls_to_repay: int | None


@pickled
@dataclasses.dataclass(frozen=True)
class Totals:
    """One forward pass, before any set-up. The seconds are estimates for this machine."""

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
    uncounted: tuple[str, ...] = ()
    """The operators that ran in the clear and whose work is unknown, so is not in `plain_macs`."""

    @property
    def estimated_seconds(self) -> float:
        return self.encrypt_seconds + self.evaluate_seconds + self.decrypt_seconds

    @property
    def encrypted_share(self) -> float:
        """The share of the model's multiply-accumulates that is done on ciphertexts.

        It is NaN if some are `uncounted`.
        """
        return math.nan if self.uncounted else self._counted_share

    @property
    def _counted_share(self) -> float:
        return self.encrypted_macs / max(self.encrypted_macs + self.plain_macs, 1)


@pickled
@dataclasses.dataclass(eq=False, repr=False)
class Report:
    """What is encrypted in a model and at what cost. Print it for a table.

    Attributes:
        layers: The encrypted layers. With an input, those that ran, in the order of running.
        plain: The names of the modules and parameters that have weights and are not encrypted.
        exposed: For each encrypted layer of a bundle whose weights the client needs for another
            purpose, such as a tied embedding, the client's tensor that holds them.
        unused: The names of converted layers that the input did not reach.
        totals: The cost of the forward pass, or None if there was no input.
        error: The relative L2 distance of the worst output from the float model's, on the input.
        equal_labels: For a classifier, the share of labels that equal the float model's.
        held: The count of weights in each part of the client half, largest first.
        held_share: Their share of all the weights. Each of these four is None if it is unknown.
    """

    layers: list[LayerReport]
    plain: list[str]
    exposed: dict[str, str]
    unused: list[str]
    totals: Totals | None
    _kinds: dict[str, str]
    error: float | None = None
    equal_labels: float | None = None
    held: dict[str, int] | None = None
    held_share: float | None = None

    @property
    def queries(self) -> int:
        """How many samples of a client's own choice reveal any encrypted layer, at most."""
        return max((layer.queries for layer in self.layers), default=0)

    def to_dict(self) -> dict[str, Any]:
        """The whole report, in types that `json.dumps` takes."""

        def as_json(layer: LayerReport) -> dict[str, Any]:
            fields = vars(layer) | {"error": _finite(layer.error)}
            return {k: list(v) if isinstance(v, tuple) else v for k, v in fields.items()}

        totals = self.totals and dataclasses.asdict(self.totals) | {
            "estimated_seconds": self.totals.estimated_seconds,
            "encrypted_share": _finite(self.totals.encrypted_share),
            "uncounted": list(self.totals.uncounted),
        }
        return {
            "layers": [as_json(layer) for layer in self.layers],
            "plain": list(self.plain),
            "exposed": dict(self.exposed),
            "unused": list(self.unused),
            "totals": totals,
            "error": _finite(self.error),
            "equal_labels": self.equal_labels,
            "held": self.held,
            "held_share": self.held_share,
            "queries": self.queries,
        }

    def __repr__(self) -> str:
        if self.totals is None:
            lines = [self._static_table(), ""]
        else:
            lines = [self._table(self.totals), "", *_cost_lines(self.totals)]
        lines += self._rounding_lines()
        if self.unused:
            lines += _paragraph("Not run", _some(self.unused))
        for index, (layer, tensor) in enumerate(self.exposed.items()):
            text = f"{_some([layer])}: the client needs its weights too, as {_some([tensor])}"
            lines += _paragraph("" if index else "Tied", text)
        by_kind = defaultdict(list)
        for name in self.plain:
            by_kind[self._kinds.get(name, "Module")].append(name)
        for index, (kind, names) in enumerate(by_kind.items()):
            text = f"{len(names)} {escape(kind, limit=_NAME_WIDTH)}: {_some(names)}"
            if kind == TIED:
                text = (
                    f"{_some(names)}, whose weights the client holds anyway. only= overrides this"
                )
            lines += _paragraph("" if index else "Stays plain", text)
        if not by_kind:
            lines += _paragraph("Stays plain", "no weights except biases")
        return "\n".join([*lines, *self._holding_lines()])

    def _rounding_lines(self) -> list[str]:
        lines = []
        if self.error is not None:
            lines += _paragraph("Output error", describe_error(self.error, self.equal_labels))
        for title, marked, meaning in _TREATMENTS:
            if names := [layer.name for layer in self.layers if marked(layer)]:
                lines += _paragraph(title, f"{_some(names)}: {meaning}")
        return lines

    def _holding_lines(self) -> list[str]:
        text = "an unknown share of the weights"
        if self.held is not None and self.held_share is not None:
            # Rounded up, so that 0% is never shown while it holds any.
            share = math.ceil(self.held_share * 1000) / 1000
            parts = [
                f"{format_count(c)} in {escape(n, limit=_NAME_WIDTH)}" for n, c in self.held.items()
            ]
            text = f"{sum(self.held.values()):,} weights, {share:.1%} of all"
            text += f": {_some(parts, 2 * _NAME_WIDTH)}" if parts else ""
        samples = f"{self.queries:,} chosen {'sample' if self.queries == 1 else 'samples'}"
        return [
            *_paragraph("Client holds", text),
            *_paragraph("Queries", f"a client can recover any layer from at most {samples}"),
        ]

    def _static_table(self) -> str:
        rows = [
            [*_first_cells(layer, _shape(layer.weight_shape)), _count(layer.additions)]
            for layer in self.layers
        ]
        header = ["layer", "weight", "bits (weight/input)", "method", "additions a row or patch"]
        if any(layer.error is not None for layer in self.layers):
            header.append("error")
            rows = [[*row, _percent(x.error)] for row, x in zip(rows, self.layers, strict=True)]
        return format_table(header, rows, align="<<<<")

    def _table(self, totals: Totals) -> str:
        def costs(part: LayerReport | Totals) -> list[str]:
            sizes = (part.bytes_sent, part.bytes_received)
            return [_count(part.additions), *(format_bytes(size or 0) for size in sizes)]

        rows = [
            [
                *_first_cells(layer, f"{_shape(layer.input_shape)} > {_shape(layer.output_shape)}"),
                *costs(layer),
                _percent(layer.error),
            ]
            for layer in self.layers
        ]
        header = ("layer", "shape", "bits", "method", "additions", "sent", "received", "error")
        footer = ("total", "", "", "", *costs(totals), "")
        return format_table(header, rows, align="<<<<", footer=footer)


def describe_error(error: float, equal_labels: float | None) -> str:
    text = f"{error:.2%} from the float model's" if math.isfinite(error) else "past all measure"
    if equal_labels is None:
        return text
    return f"{text}; {math.floor(equal_labels * 1000) / 1000:.1%} of labels are equal"


def _finite(value: float | None) -> float | None:
    """JSON has no NaN or infinity."""
    return value if value is not None and math.isfinite(value) else None


def _shape(shape: Sequence[int] | None) -> str:
    return "x".join(map(str, shape or ()))


def _percent(error: float | None) -> str:
    return "-" if error is None else f"{error:.2%}"


def _count(count: int | None) -> str:
    return "-" if count is None else format_count(count)


def _first_cells(layer: LayerReport, shape: str) -> list[str]:
    bits = f"{layer.weight_bits}/{layer.activation_bits}"
    return [escape(layer.name, limit=_NAME_WIDTH), shape, bits, layer.method or "-"]


def _some(names: Sequence[str], width: int = _NAME_WIDTH) -> str:
    shown = ", ".join(escape(name, limit=width) for name in names[:_NAMES_SHOWN])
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
        f"{math.floor(totals._counted_share * 1000) / 1000:.1%} of "
        f"{format_count(totals.encrypted_macs + totals.plain_macs)} multiply-accumulates"
    )
    if totals.uncounted:
        share = f"unknown, as the work of {_some(totals.uncounted)} is not counted. At most {share}"
    return [
        *_paragraph("Rounds", str(totals.rounds)),
        *_paragraph("Estimated time", time),
        *(_compact_lines(totals.compact) if totals.compact else []),
        *_paragraph("Encrypted", share),
    ]


def _compact_lines(cost: CompactCost) -> list[str]:
    calls = cost.calls_to_repay
    repaid = "never repaid"
    if calls:
        repaid = f"repaid by {calls:,} such {'call' if calls == 1 else 'calls'}"
    size = format_bytes(cost.bytes_sent + cost.bytes_received)
    set_up = f"{format_seconds(cost.set_up_seconds)} and {format_bytes(cost.set_up_bytes)}"
    meaning = "It is one exchange that makes later calls faster. A client makes it once that pays"
    return [
        *_paragraph("After set-up", f"{format_seconds(cost.seconds)} and {size} a call"),
        *_paragraph("Set-up", f"{set_up}, {repaid}. {meaning}"),
    ]
