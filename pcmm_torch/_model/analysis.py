"""Fills in the report on a model, for `summary`, `export`, `--check` and `inspect` alike."""

import dataclasses
import math
from collections import Counter
from collections.abc import Sequence

from .._bundle.manifest import COMPILING_COLUMNS
from .._client.layers import Layer
from .._client.masking import calls_to_repay, cheapest_set_up, saving
from .._io.terminal import ProgressBar
from .._plan.geometry import Shape
from .._plan.kernel import Kernel
from .accuracy import Trial, Use
from .client_weights import held_share
from .draft import RoundedModel
from .estimate import Form, Request, estimate
from .report import CompactCost, LayerReport, Report, Totals


def report(model: RoundedModel, trial: Trial | None = None, *, costed: bool = False) -> Report:
    """With a `trial` it has the errors on those samples and, if `costed`, what they would cost."""
    uses = {} if trial is None else {layer.name: use for layer, use in trial.uses.items()}
    layers = list(trial.uses) if trial is not None and costed else model.layers
    rows, requests = [], []
    with ProgressBar("Planning", len(layers), unit="layers") as bar:
        for layer in layers:
            if trial is not None and costed:
                row, its_requests = _costed(layer, trial.uses[layer])
                requests += its_requests
            else:
                row = _described(layer, None if layer.facts else _planned(layer))
            if (use := uses.get(layer.name)) and use.closeness:
                row = dataclasses.replace(row, error=min(use.closeness.error, 1.0))
            rows.append(row)
            bar.advance()
    result = Report(
        layers=rows,
        plain=list(model.plain),
        _kinds=dict(model.plain),
        exposed=dict(model.exposed),
        unused=[],
        totals=None,
        held=None if model.held is None else dict(Counter(model.held).most_common()),
        held_share=held_share(model),
    )
    if trial is not None and trial.closeness is not None:
        result.error, result.equal_labels = trial.closeness.error, trial.closeness.equal_labels
    if trial is not None and costed:
        result.unused = [layer.name for layer in model.layers if layer not in trial.uses]
        result.totals = Totals(
            additions=sum(request.additions for request in requests),
            rounds=len(requests),
            bytes_sent=sum(row.bytes_sent or 0 for row in rows),
            bytes_received=sum(row.bytes_received or 0 for row in rows),
            encrypted_macs=trial.encrypted_macs,
            plain_macs=trial.plain_macs,
            **estimate(model.layers[0].link.key, requests)._asdict(),
            compact=_compact_cost(layers, requests),
            uncounted=tuple(sorted(trial.unknown)),
        )
    return result


def _planned(layer: Layer) -> Kernel | None:
    """The layer's kernel, to count additions with. A simulated model keeps no plan from this."""
    if layer.kernel is None:
        return None
    return Kernel.from_matrix(layer.kernel.geometry, layer.kernel.matrix.planned())


def _described(layer: Layer, planned: Kernel | None) -> LayerReport:
    """What can be said with no input."""
    method, additions = None, None
    if planned is not None:
        method, additions = planned.matrix.planner, planned.matrix.additions
    elif layer.facts is not None:
        method, additions = layer.facts.method, layer.facts.additions
    return LayerReport(
        layer.name,
        tuple(layer.geometry.weight_shape),
        layer.weight_bits,
        layer.activation_bits,
        method,
        additions,
        balanced=layer.balance is not None,
        limbs=(layer.weight_limbs.count, layer.input_limbs.count),
        rounded_again=layer.regrouped,
    )


def _first_form(layer: Layer, shapes: Sequence[Shape]) -> Form:
    """The ciphertexts that a newly loaded layer ends a pass of these requests with."""
    if layer.link.compact is None:
        return "ordinary"
    geometry = layer.served.geometry
    if (set_up := cheapest_set_up(geometry, layer.gain)) is None:
        return "compact"
    pays = sum(saving(geometry, shape) for shape in shapes) >= set_up.cost
    return "set up" if layer.link.compact.eager or pays else "compact"


def _costed(layer: Layer, use: Use) -> tuple[LayerReport, list[Request]]:
    geometry, kernel = layer.served.geometry, _planned(layer)
    assert kernel is not None
    form = _first_form(layer, [shape for shape, _ in use.requests])
    requests = []
    for shape, bound in use.requests:
        outputs = math.prod(geometry.output_shape(shape))
        request = Request(
            inputs=math.prod(shape),
            outputs=outputs,
            bound=layer.gain * bound,
            additions=kernel.additions(shape),
            columns=geometry.columns(shape),
            form=form,
            more_masks=max(geometry.image_multiples(shape) - outputs, 0),
        )
        requests.append(request)
    if form == "ordinary":
        size = layer.link.key.public_key._scheme.ciphertext_bytes
    else:
        size = layer.link.curve.point_bytes
    row = dataclasses.replace(
        _described(layer, kernel),
        additions=sum(request.additions for request in requests),
        input_shape=use.shape,
        output_shape=layer.geometry.output_shape(use.shape),
        rounds=len(requests),
        bytes_sent=size * sum(request.inputs for request in requests),
        bytes_received=size * sum(request.outputs for request in requests),
    )
    return row, requests


def _compact_cost(layers: Sequence[Layer], requests: Sequence[Request]) -> CompactCost | None:
    """None unless all the layers that ran can be set up. An image counts as one more limb."""
    set_ups = []
    for layer in layers:
        geometry = layer.served.geometry
        if layer.link.compact is None or not (plan := cheapest_set_up(geometry, layer.gain)):
            return None
        samples = plan.limbs + 1
        columns = samples + 2 * COMPILING_COLUMNS * (geometry.taps > 1)
        bits = layer.weight_limbs.bits or layer.weight_bits
        request = Request(
            inputs=math.prod(geometry.set_up_shape(samples)),
            outputs=samples * geometry.image_size,
            bound=layer.gain << (plan.limb_bits - 1),
            additions=columns * math.prod(geometry.weight_shape) * bits // 7,
            columns=samples,
            form="compact",
        )
        set_ups.append(request)
    if not layers:
        return None

    def seconds(of: Sequence[Request], form: Form) -> float:
        return sum(estimate(layers[0].link.key, [each._replace(form=form) for each in of])[:3])

    set_up, size = seconds(set_ups, "compact"), layers[0].link.curve.point_bytes
    before, after = seconds(requests, "compact"), seconds(requests, "set up")
    return CompactCost(
        seconds=after,
        bytes_sent=size * sum(request.inputs for request in requests),
        bytes_received=size * sum(request.outputs for request in requests),
        set_up_seconds=set_up,
        set_up_bytes=size * sum(each.inputs + each.outputs for each in set_ups),
        calls_to_repay=calls_to_repay(set_up, before - after),
    )
