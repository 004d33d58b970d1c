"""Starts or joins a Ray cluster so that no address is contacted but the one that was given.

Left to itself, Ray asks three cloud metadata services where it runs, posts a report even with usage
statistics off, and swaps loopback for the address that leads to a public DNS server. Under
`uv run` it uploads the working folder to the cluster, with any keys and tokens that are in it. It
reads its settings when it is imported, so nothing in this package imports it at the top of a file.
"""

import contextlib
import logging
import os
import secrets
import site
import socket
import sys
import tempfile
import urllib.parse
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .._errors import ServerError

LOCAL = "local"
LOOPBACK = "127.0.0.1"

NODE: dict[str, Any] = {"num_gpus": 0, "resources": {"TPU": 0}}
"""With these given, a new node does not look for accelerators, which asks a metadata service."""

_QUIET = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, it stops the search for an address
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
}
_LONGEST_FOLDER = 35  # Ray's sockets lie 70 characters deeper, and a socket's path ends at 107
_CONNECT_SECONDS = 10


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    if "ray" in sys.modules:
        raise RuntimeError("Ray is already imported, so it is too late to keep it off the network")
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextlib.contextmanager
def private_environment() -> Iterator[None]:
    """The variables under which a cluster started here stays on loopback, and admits only us."""
    parent = tempfile.gettempdir()
    if len(os.fsencode(parent)) + len("/pcmm-12345678") > _LONGEST_FOLDER:
        parent = "/tmp"
    with (
        tempfile.TemporaryDirectory("", "pcmm-", parent, ignore_cleanup_errors=True) as folder,
        socket.socket() as dead_end,
    ):
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}\n")  # or Ray asks the clouds
        dead_end.bind((LOOPBACK, 0))  # a port of our own, where nothing listens
        variables = _QUIET | {
            "RAY_USAGE_STATS_REPORT_URL": f"http://{LOOPBACK}:{dead_end.getsockname()[1]}/",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_TMPDIR": folder,
            "HOME": folder,
            "PYTHONUSERBASE": site.getuserbase(),  # which would otherwise move with HOME
            "no_proxy": "*",
        }
        with _environment(variables):
            yield


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """Be a driver of the cluster whose head is at `address`, or of a new one for "local"."""
    options: dict[str, Any]
    if address == LOCAL:
        environment = private_environment()
        options = NODE | {"_node_ip_address": LOOPBACK, "include_dashboard": False}
    else:
        environment = _environment(_QUIET)
        options = {"_node_ip_address": _own_address_towards(address)}
    home = os.environ.get("HOME")
    with environment:
        import ray

        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
            # Ray's processes keep the private home. Here, ~ must not lead to a folder that goes.
            if home is None:
                os.environ.pop("HOME", None)
            else:
                os.environ["HOME"] = home
            yield
        finally:
            ray.shutdown()


def _own_address_towards(address: str) -> str:
    """This machine's address as the head sees it. Ray would try a dead head for minutes."""
    try:
        head = urllib.parse.urlsplit(f"//{address}")
        host, port = head.hostname, head.port
        if not host or not port or head.netloc != address:
            raise ValueError
    except ValueError:
        raise ValueError(
            f"--ray takes `local`, or the HOST:PORT of a cluster's head, not {address!r}"
        ) from None
    try:
        with socket.create_connection((host, port), _CONNECT_SECONDS) as probe:
            return str(probe.getsockname()[0])
    except OSError as error:
        raise ServerError(
            f"no Ray cluster answers at {address} ({error.strerror or error}). Start one with "
            "`ray start`, or use --ray local."
        ) from None
