"""Show what a bundle, a plan, a ciphertext or a key is. Nothing secret is printed.

For a plan, and for each layer of a bundle, it counts the ciphertext additions beside those of
Cussen's method and of schoolbook multiplication. For a bundle it prints the digest, which a client
can pin with `pcmm infer --digest`.
"""

import argparse
import json
from pathlib import Path

from .. import _options
from .._secrets import add_password_file

SUMMARY = "describe a bundle, a plan, a ciphertext or a key"
EXAMPLES = """
pcmm inspect net.pcmm
pcmm inspect weights.plan --json
pcmm inspect owner.pub.pem
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, metavar="PATH", help="a bundle's folder, or a file")
    add_password_file(parser, "of a secret key")
    _options.add_json(parser)


def run(options: argparse.Namespace) -> None:
    from .._inspection import describe_bundle, describe_file

    if options.path.is_dir():
        facts, text = describe_bundle(options.path)
    else:
        facts, text = describe_file(options.path, options.password_file)
    print(json.dumps(facts) if options.json else text)
