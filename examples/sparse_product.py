"""One party has a sparse matrix, another a vector, and a server multiplies them unseen.

Each function is one party's step, and only bytes pass between them. To use your own matrix:
python examples/sparse_product.py matrix.mtx
"""

import sys

import numpy as np
import scipy.io
import scipy.sparse

from pcmm_torch import packed


def vector_owner(vector: np.ndarray, job_bytes: bytes, public_key_bytes: bytes) -> bytes:
    job = packed.SparseMatvec.from_bytes(job_bytes)
    return job.encrypt_right(vector, packed.PublicKey.from_bytes(public_key_bytes)).to_bytes()


def server(job_bytes: bytes, key_bytes: bytes, *operand_bytes: bytes) -> bytes:
    job = packed.SparseMatvec.from_bytes(job_bytes)
    left, right = map(packed.EncryptedMatrix.from_bytes, operand_bytes)
    return job.multiply(left, right, packed.EvaluationKey.from_bytes(key_bytes)).to_bytes()


def matrix_owner(matrix: scipy.sparse.sparray, their_vector: np.ndarray) -> np.ndarray:
    key = packed.SecretKey.generate("bfv")
    job = packed.SparseMatvec.from_matrix(matrix, max_abs=(abs(matrix).max(), 127))
    print(job, job.cost, sep="\n")
    left = job.encrypt_left(matrix, key.public_key).to_bytes()
    # In a deployment this goes straight to the server: the key's holder could read it.
    right = vector_owner(their_vector, job.for_vector_owner().to_bytes(), key.public_key.to_bytes())
    reply = server(job.for_server().to_bytes(), key.evaluation_key(job).to_bytes(), left, right)
    return job.decrypt(packed.EncryptedMatrix.from_bytes(reply), key).numpy()


if len(sys.argv) > 1:
    a = scipy.sparse.csr_array(scipy.io.mmread(sys.argv[1]))
else:
    a = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(2000, 2000)).tocsr()
x = np.random.default_rng(0).integers(-127, 128, a.shape[1])
error = np.abs(matrix_owner(a, x) - a @ x).max()
print(f"largest error: {error:g}, in results up to {np.abs(a @ x).max():g}")
