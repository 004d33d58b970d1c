"""A server multiplies matrices, then runs a linear layer, and sees neither data nor weights."""

import torch

from pcmm_torch import packed

# Integers, exactly. The job is public: it fixes the sizes, the limits and the algorithm.
key = packed.SecretKey.generate("bfv")
a, b = torch.randint(-127, 128, (20, 30)), torch.randint(-127, 128, (30, 10))
job = packed.Matmul(20, 30, 10, max_abs=(127, 127))
left, right = job.encrypt_left(a, key.public_key), job.encrypt_right(b, key.public_key)
product = job.multiply(left, right, key.evaluation_key(job))
print(job, job.cost, sep="\n")
print("exact:", torch.equal(job.decrypt(product, key), a @ b))

# Reals. The model's owner encrypts the layer for the client's key, and gives it to the server.
key = packed.SecretKey.generate("ckks")
linear, x = torch.nn.Linear(64, 10), torch.rand(8, 64)
layer = packed.EncryptedLinear.from_float(linear, key.public_key, max_abs=(1.0, 0.5), batch=8)

# The client gets only the job, since its key would open the layer.
job = packed.LinearJob.from_bytes(layer.job.to_bytes())
reply = layer(job.encrypt_left(x, key.public_key), key.evaluation_key(job))
error = (job.decrypt(reply, key) - linear(x)).abs().max()
print(f"largest error of the layer: {error:.1e}")
