"""Show what a bundle, a plan (a saved pcmm_torch.Plan), a ciphertext or a key is.

Nothing secret is printed. For a bundle it prints the digest, the hash by which `pcmm infer
--digest` refuses any other. Given the URL of `pcmm serve`, it describes the bundle there, and says
what is left of your quota. For weights it counts the server's work, in additions of ciphertexts,
beside that of Cussen's method and of schoolbook multiplication.
"""

import argparse
import json
from pathlib import Path

from .. import _options
from .._secrets import add_password_file, add_server_options, server_keywords

SUMMARY = "describe a bundle, a plan, a ciphertext or a key"
EXAMPLES = """
pcmm inspect net.pcmm
pcmm inspect https://edge.example:8000/models/net --token-file token.txt
pcmm inspect weights.plan --json
pcmm inspect owner.pub.pem
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a bundle's folder, a server's URL, or a file")
    add_password_file(parser, "of a secret key")
    _options.add_json(parser)
    add_server_options(parser)


def run(options: argparse.Namespace) -> None:
    from .._inspection import describe_bundle, describe_file, describe_server

    if connecting := server_keywords(options.path, options):
        facts, text = describe_server(options.path, connecting)
    elif Path(options.path).is_dir():
        facts, text = describe_bundle(Path(options.path))
    else:
        facts, text = describe_file(Path(options.path), options.password_file)
    print(json.dumps(facts) if options.json else text)
