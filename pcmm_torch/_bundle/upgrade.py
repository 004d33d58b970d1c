"""Bundles of earlier releases, whose manifests have no hashes of the layers' images.

The weights fix the hashes, and both halves stay as they are. So a bundle gets the same new digest
whether it is opened, inspected, served or written anew.
"""

from collections.abc import Mapping
from pathlib import Path

from .._elgamal.compact import image_hashes
from .._io.files import StrPath, write_atomically
from .._io.terminal import ProgressBar
from .._plan.kernel import Kernel
from .folder import check_destination, drafting, read_half, read_kernels, read_manifest
from .manifest import MANIFEST_NAME, Manifest


def _with_hashes(manifest: Manifest, kernels: Mapping[str, Kernel]) -> Manifest:
    images = {}
    with ProgressBar("Hashing", len(kernels), unit="layers") as bar:
        for name, kernel in kernels.items():
            images[name] = image_hashes(kernel)
            bar.advance()
    return manifest.with_images(images)


def upgraded(
    folder: StrPath, manifest: Manifest, kernels: Mapping[str, Kernel] | None = None
) -> Manifest:
    """A folder's manifest, with the hashes that it gains if it is old and has its server half.

    `kernels` are that half's, if they have been read already.
    """
    if manifest.images is not None or not Path(folder, manifest.server.name).is_file():
        return manifest
    return _with_hashes(manifest, kernels or read_kernels(folder, manifest))


def rewrite_bundle(source: StrPath, folder: StrPath, *, overwrite: bool, commit: bool) -> Manifest:
    """Write a bundle's halves again, under a manifest of today's."""
    check_destination(folder, overwrite)
    manifest = read_manifest(source)
    server, client = (read_half(source, half) for half in (manifest.server, manifest.client))
    if commit:
        manifest = _with_hashes(manifest, read_kernels(source, manifest))
    else:
        manifest = manifest.with_images({})
    with drafting(folder, overwrite) as draft:
        write_atomically(draft / manifest.server.name, [server], private=True)
        write_atomically(draft / manifest.client.name, [client])
        write_atomically(draft / MANIFEST_NAME, [manifest.to_bytes()])
    return manifest
