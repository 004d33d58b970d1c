"""What can be said of a bundle, a plan, a ciphertext or a key with no secret."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._data.names import listed
from .._data.sources import is_safetensors
from .._errors import FormatError
from .._export import bundle_report
from .._io.container import Container, unpack
from .._io.files import KeyKind, kind_of_key
from .._io.limits import describe_integer, read_file
from .._io.plain import peak
from .._io.terminal import ProgressBar, escape, format_bytes, format_table
from .._plan import matrix
from .._plan.matrix import Matrix
from .._plan.scheme import EC_ELGAMAL
from .._tensor import tensor
from .._tensor.scales import describe_scale
from ._output import counted, format_lines, format_shape
from ._samples import Samples
from ._secrets import load_public_key, load_secret_key

_BASELINES = ("cussen", "schoolbook")


class Description(NamedTuple):
    facts: dict[str, Any]
    text: str


def describe_file(path: Path, password_file: Path | None) -> Description:
    data, name = read_file(path), repr(str(path))
    if kind := kind_of_key(data):
        return _key(path, kind, password_file)
    found = Container(data, name).fields.get("format") if is_safetensors(data) else None
    if found == tensor.FORMAT:
        return _ciphertext(Samples.parse(data, name), len(data))
    if found == matrix.FORMAT:
        container = unpack(data, matrix.FORMAT, matrix.VERSION, origin=name)
        return _saved_plan(matrix.restore_plan(container), len(data))
    if path.with_name("manifest.json").exists():
        remedy = " If it is part of a bundle, give the folder."
    elif path.suffix.lower() == ".onnx":
        remedy = " Make a bundle of an ONNX model with `pcmm export`."
    else:
        remedy = f" Its format is {found[:80]!r}." if found else ""
    raise FormatError(f"{name} is not a bundle, a plan, a ciphertext or a key.{remedy}")


def _key(path: Path, kind: KeyKind, password_file: Path | None) -> Description:
    title = "secret key" if kind.secret else "public key"
    facts: dict[str, Any] = {"kind": title, "scheme": None, "fingerprint": None}
    lines = {"Kind": f"{title}, protected by a password" if kind.protected else title}
    if kind.secret:
        facts["protected"] = kind.protected
    if kind.protected and password_file is None:
        lines["Fingerprint"] = "unknown without --password-file"
    else:
        if kind.secret:
            key = load_secret_key(path, password_file).public_key
        else:
            key = load_public_key(path)
        facts |= {"scheme": key._scheme.name, "fingerprint": key.fingerprint}
        lines["Scheme"] = f"{key._scheme.name}, {key._scheme.key_bits} bits"
        lines["Fingerprint"] = key.fingerprint
    return Description(facts, format_lines(lines))


def _ciphertext(samples: Samples, size: int) -> Description:
    x = samples.tensor
    facts = {
        "kind": "ciphertext",
        "scheme": x._scheme.name,
        "fingerprint": x.public_key.fingerprint,
        "shape": x.shape,
        "dtype": x._dtype,
        "scale": x._scale.tolist(),
        "bound": x.bound,
        "bytes": size,
    }
    lines = {
        "Kind": f"ciphertext, {format_bytes(size)}",
        "Scheme": facts["scheme"],
        "Key": facts["fingerprint"],
        "Shape": format_shape(x.shape),
        "Values": f"{facts['dtype']}, in steps of {describe_scale(x._scale)}",
        "Bound": f"±{describe_integer(x.bound)} steps",
    }
    return Description(facts, format_lines(lines))


def _additions_by(method: str, plan: Matrix) -> int:
    if method == plan.planner:
        return plan.additions
    twin = copy.copy(plan)  # which leaves the program behind
    twin.method = method
    return twin.additions


def _baselines(plan: Matrix) -> dict[str, int]:
    return {f"{method}_additions": _additions_by(method, plan) for method in _BASELINES}


def _saved_plan(plan: Matrix, size: int) -> Description:
    values = plan.entries()[2]
    baselines = _baselines(plan)
    facts = {
        "kind": "plan",
        "shape": plan.shape,
        "nonzero": len(values),
        "max_abs": peak(values),
        "gain": plan.gain,
        "bytes": size,
        "method": plan.planner,
        "additions": plan.additions,
        **baselines,
    }
    lines = {
        "Kind": f"plan, {format_bytes(size)}",
        "Shape": f"{format_shape(plan.shape)} (outputs × inputs)",
        "Weights": f"{len(values):,} not zero, within ±{peak(values):,}",
        "Gain": f"{plan.gain:,} (a result's bound over its input's)",
    }
    titles = [f"this plan ({plan.planner})", *_BASELINES]
    rows = [
        [title, f"{count:,}", f"{count / max(len(values), 1):.2f}"]
        for title, count in zip(titles, [plan.additions, *baselines.values()], strict=True)
    ]
    table = format_table(["method", "additions a sample", "a weight"], rows)
    return Description(facts, f"{format_lines(lines)}\n\n{table}")


def describe_server(url: str, connecting: dict[str, Any]) -> Description:
    """As for a folder with all that the server gives out, and with the client's quota."""
    from .._bundle.manifest import MANIFEST_NAME
    from .._client.http import Remote

    remote = Remote(url, **connecting)
    address = f"{remote.url}#{remote.manifest.digest}"
    facts: dict[str, Any] = {"address": address}
    lines = [("Address", address)]
    if remote.quota is not None and (allowance := remote.quota.allowance) is not None:
        facts |= allowance.to_json()
        lines.append(("Quota", f"{facts['samples_left']:,} of {allowance.quota:,} rows left"))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, MANIFEST_NAME).write_bytes(remote.manifest.to_bytes())
        Path(folder, remote.manifest.client.name).write_bytes(remote.client_half())
        with remote.checking("client half"):
            bundle = describe_bundle(Path(folder), lines)
    return Description(bundle.facts | facts, bundle.text)


def describe_bundle(folder: Path, place: Sequence[tuple[str, str]] = ()) -> Description:
    """Each half that is in the folder is checked. Without the server's, there are no baselines."""
    from .._bundle.folder import read_half, read_kernels, read_manifest
    from .._bundle.upgrade import upgraded

    manifest = read_manifest(folder)
    baselines: dict[str, dict[str, int]] = {}
    if has_server := (folder / manifest.server.name).exists():
        kernels = read_kernels(folder, manifest)
        manifest = upgraded(folder, manifest, kernels)
        with ProgressBar("Counting", len(kernels), unit="layers") as bar:
            for name, kernel in kernels.items():
                baselines[name] = _baselines(kernel.matrix)
                bar.advance()
    has_client = (folder / manifest.client.name).exists()
    client = read_half(folder, manifest.client) if has_client else None

    whole = bundle_report(folder, manifest)
    checked = manifest.checked_curves() == list(EC_ELGAMAL)
    report = whole.to_dict()
    unknown = {f"{method}_additions": None for method in _BASELINES}
    layers = [
        {key: value for key, value in layer.items() if value is not None}
        | baselines.get(layer["name"], unknown)
        for layer in report["layers"]
    ]
    facts = {
        "kind": "bundle",
        "digest": manifest.digest,
        "checked": checked,
        "source": manifest.source,
        "schemes": manifest.schemes,
        "server_bytes": manifest.server.size,
        "client_bytes": manifest.client.size,
        "has_server": has_server,
        "has_client": has_client,
        "layers": layers,
        "plain": report["plain"],
        **{key: report[key] for key in ("exposed", "held", "held_share", "queries")},
    }
    lines = [
        ("Kind", f"bundle from {manifest.source}, {counted(len(layers), 'encrypted layer')}"),
        ("Digest", manifest.digest),
        *place,
        ("Results", "are checked" if checked else "cannot be checked: the layers lack hashes"),
        ("Server half", _half(manifest.server.size, "has the weights", has_server)),
        ("Client half", _half(manifest.client.size, "every client gets", has_client)),
    ]
    if client is not None and manifest.source == "onnx":
        more_facts, more_lines = _interface(client)
        facts |= more_facts
        lines += more_lines
    below_its_table = str(whole).rpartition("\n\n")[2]
    sections = [format_lines(lines), _layer_table(layers), below_its_table]
    return Description(facts, "\n\n".join(sections))


def _half(size: int, role: str, is_here: bool) -> str:
    text = f"{format_bytes(size)}, which {role}"
    return text if is_here else f"{text}, not here"


def _interface(client: bytes) -> tuple[dict[str, Any], list[tuple[str, str]]]:
    """What an ONNX model takes and gives, and what its bundle records of their meaning."""
    from .._onnx.run.client_half import ClientHalf, Metadata

    half, lines = ClientHalf.parse(client), []
    metadata = Metadata.of(half.model)
    facts: dict[str, Any] = {
        key: getattr(metadata, key) for key in ("features", "classes", "pixels")
    }
    for side, ports in zip(("input", "output"), half.ports(), strict=True):
        facts[f"{side}s"] = [
            {"name": port.name, "shape": port.shape, "dtype": _dtype_name(port.dtype)}
            for port in ports
        ]
        lines += [(side.title(), _port_line(**port)) for port in facts[f"{side}s"]]
    recorded = [
        ("Features", listed(metadata.features)),
        *(("Classes", listed(labels)) for labels in metadata.classes.values()),
        ("Pixels", ", ".join(f"{name}={value}" for name, value in metadata.pixels.items())),
    ]
    return facts, lines + [(title, text) for title, text in recorded if text]


def _dtype_name(dtype: Any) -> str:
    if dtype is None:
        return "sequence"
    return "string" if np.dtype(dtype).kind == "O" else np.dtype(dtype).name


def _port_line(name: str, shape: tuple[object, ...] | None, dtype: str) -> str:
    sizes = "any shape" if shape is None else format_shape(shape)
    return f"{escape(name, limit=60)}: {dtype}, {sizes}"


def _layer_table(layers: list[dict[str, Any]]) -> str:
    counts = ["additions", *(f"{method}_additions" for method in _BASELINES)]
    rows = [
        [
            escape(layer["name"], limit=40),
            "x".join(map(str, layer["weight_shape"])),
            f"{layer['weight_bits']}/{layer['activation_bits']}",
            layer["method"],
            *("-" if layer[key] is None else f"{layer[key]:,}" for key in counts),
        ]
        for layer in layers
    ]
    header = ["layer", "weight", "bits", "method", "additions", *_BASELINES]
    key = (
        "Bits are those of a weight / of an input. Additions are the server's work for one row or\n"
        "image patch. The last two columns have what other methods would take."
    )
    return f"{format_table(header, rows, align='<<<<')}\n{key}"
