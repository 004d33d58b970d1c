"""One matrix-vector product under each scheme, from the client's bytes back to its result.

Each phase includes reading and writing its messages, and so evaluation includes re-randomising.
Set-up is left out: keys, plans, and the encryption of `packed`'s weights. One thread.
"""

import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import pcmm_torch as pcmm
from pcmm_torch import packed, paillier, tfhe

from .harness import Row, median_seconds, parser, report

# Outputs, inputs, and the signed bits of both operands.
WORKLOADS = {"small": (8, 16, 4), "layer": (128, 784, 8)}


class Parties(NamedTuple):
    encrypt: Callable[[torch.Tensor], bytes]
    evaluate: Callable[[bytes], bytes]
    decrypt: Callable[[bytes], torch.Tensor]
    setup_bytes: int  # what the server is sent once for each key


def additive(key: Any, w: torch.Tensor, largest: int) -> Parties:
    plan, read = pcmm.Plan.compile(w), pcmm.EncryptedTensor.from_bytes
    return Parties(
        lambda x: key.public_key.encrypt(x, max_abs=largest).to_bytes(),
        lambda request: (plan @ read(request)).to_bytes(),
        lambda reply: key.decrypt(read(reply)),
        0,
    )


def bicyclic(scheme: str, w: torch.Tensor, largest: int) -> Parties:
    key, read = packed.SecretKey.generate(scheme), packed.EncryptedMatrix.from_bytes
    job = packed.Matmul(*w.shape, 1, max_abs=(largest, largest))
    weights, key_bytes = job.encrypt_left(w, key.public_key), key.evaluation_key(job).to_bytes()
    evaluation_key = packed.EvaluationKey.from_bytes(key_bytes)
    return Parties(
        lambda x: job.encrypt_right(x[:, None], key.public_key).to_bytes(),
        lambda request: job.multiply(weights, read(request), evaluation_key).to_bytes(),
        lambda reply: job.decrypt(read(reply), key)[:, 0].round().long(),
        len(key_bytes) + len(weights.to_bytes()),
    )


def parmesan(w: torch.Tensor, largest: int) -> Parties:
    key, read = tfhe.SecretKey.generate(), tfhe.EncryptedIntegers.from_bytes
    plan, ev = pcmm.Plan.compile(w), key.evaluation_key()
    ev.sign(key.encrypt(1))  # unpacks the key
    return Parties(
        lambda x: key.encrypt(x, bits=largest.bit_length()).to_bytes(),
        lambda request: ev.matmul(plan, read(request), bits=largest.bit_length()).to_bytes(),
        lambda reply: key.decrypt(read(reply)),
        len(ev.to_bytes()),
    )


SCHEMES: dict[str, Callable[[torch.Tensor, int], Parties]] = {
    "elgamal": lambda *job: additive(pcmm.SecretKey.generate(), *job),
    "paillier": lambda *job: additive(paillier.SecretKey.generate(), *job),
    "bfv": lambda *job: bicyclic("bfv", *job),
    "ckks": lambda *job: bicyclic("ckks", *job),
    "tfhe": parmesan,
}


def timed(step: Callable[[Any], Any], argument: Any) -> tuple[Any, float]:
    results = []
    seconds = median_seconds(lambda: results.append(step(argument)), budget=0.3)
    return results[-1], seconds


def measure(scheme: str, outputs: int, inputs: int, bits: int) -> Row:
    torch.manual_seed(0)
    largest = 2 ** (bits - 1) - 1
    w, x = (torch.randint(-largest, largest + 1, size) for size in [(outputs, inputs), (inputs,)])
    parties = SCHEMES[scheme](w, largest)
    request, encrypt_seconds = timed(parties.encrypt, x)
    reply, evaluate_seconds = timed(parties.evaluate, request)
    result, decrypt_seconds = timed(parties.decrypt, reply)
    if not torch.equal(result, w @ x):
        raise SystemExit(f"the product under {scheme} is wrong")
    return {
        "scheme": scheme,
        "encrypt_seconds": encrypt_seconds,
        "evaluate_seconds": evaluate_seconds,
        "decrypt_seconds": decrypt_seconds,
        "total_seconds": encrypt_seconds + evaluate_seconds + decrypt_seconds,
        "request_bytes": len(request),
        "reply_bytes": len(reply),
        "setup_bytes": parties.setup_bytes,
    }


def main() -> None:
    built = [s for s in SCHEMES if s != "tfhe" or importlib.util.find_spec("pcmm_tfhe_native")]
    arguments = parser(__doc__)
    arguments.add_argument("--schemes", nargs="+", choices=SCHEMES, default=built)
    arguments.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options = arguments.parse_args()
    torch.set_num_threads(1)
    tables = {
        "{} × {}, {} bits".format(*WORKLOADS[workload]): [
            measure(scheme, *WORKLOADS[workload])
            for scheme in options.schemes
            if (scheme, workload) != ("tfhe", "layer")  # it would take hours
        ]
        for workload in options.workloads
    }
    report(options, tables)


if __name__ == "__main__":
    main()
