"""Swap one nn.Linear by hand: the classifier's head runs on encrypted features.

Nothing checks a result that is computed by hand. For that, use pcmm.convert and pcmm.export.
"""

import torch
from torch import nn

import pcmm_torch as pcmm

torch.manual_seed(0)
body = nn.Sequential(nn.Linear(20, 64), nn.Tanh())
head = nn.Linear(64, 3)
x = torch.randn(4, 20)

# The weight owner needs no key.
encrypted_head = pcmm.EncryptedLinear.from_float(head, weight_bits=8)

# The data owner encrypts. max_abs is public, so it comes from the model (tanh), not from the data.
key = pcmm.SecretKey.generate()
request = key.public_key.encrypt(body(x), max_abs=1.0).to_bytes()

# The weight owner sees these bytes and nothing else.
reply = encrypted_head(pcmm.EncryptedTensor.from_bytes(request)).to_bytes()

logits = key.decrypt(pcmm.EncryptedTensor.from_bytes(reply))
print(encrypted_head)
print(f"sent {len(request)} bytes, received {len(reply)}")
print(f"largest difference from float: {(logits - head(body(x))).abs().max():.4f}")
