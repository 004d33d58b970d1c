"""Make a key pair: the secret key in KEY.pem, and the public key beside it in KEY.pub.pem.

Give the public key to whoever encrypts. The secret key stays with whoever reads the results, and
only its owner can read its file.
"""

import argparse
import os
from pathlib import Path

from .. import _options
from .._output import check_folder, print_report
from .._secrets import SCHEMES, add_password_file, key_types, public_path, read_secret_line

SUMMARY = "make a secret key and its public key"
EXAMPLES = """
pcmm keygen -o owner.pem
pcmm keygen -o owner.pem --password-file password.txt
pcmm keygen -o owner.pem --curve gls254
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _options.add_output(parser, "KEY.pem", "the secret key's file")
    parser.add_argument("--force", action="store_true", help="replace files that exist")
    add_password_file(parser, "to protect the secret key with")
    parser.add_argument(
        "--scheme",
        choices=SCHEMES,
        default="elgamal",
        help="paillier is far slower, but its results may pass 2**40 (default: elgamal)",
    )
    _options.add_curve(parser)
    _options.add_json(parser)


def run(options: argparse.Namespace) -> None:
    if options.curve and options.scheme != "elgamal":
        raise ValueError(f"a key of {options.scheme} has no curve. Leave out --curve or --scheme.")
    secret: Path = options.output
    check_folder(secret)
    check_folder(public := public_path(secret))
    for path in (secret, public):
        if os.path.lexists(path) and not options.force:
            raise FileExistsError(
                f"{str(path)!r} exists, and what was encrypted for a key is lost with it. Give -o "
                "another name, or --force to replace it."
            )
    password = options.password_file and read_secret_line(options.password_file, "password")

    from ..._io.files import write_atomically

    key = key_types(options.scheme).SecretKey.generate(**_options.curve_option(options))
    # The public key goes first, as it is the one that can be put back.
    before = public.read_bytes() if public.is_file() else None
    key.public_key.save(public)
    try:
        key.save(secret, password=password, overwrite=options.force)
    except BaseException:
        if before is None:
            public.unlink()
        else:
            write_atomically(public, [before])
        raise

    fingerprint = key.public_key.fingerprint
    print_report(
        options.json,
        {"secret_key": str(secret), "public_key": str(public), "fingerprint": fingerprint},
        {
            "Secret key": f"{secret} (keep it: nothing else can decrypt)",
            "Public key": f"{public} (give it to whoever encrypts)",
            "Fingerprint": fingerprint,
        },
    )
