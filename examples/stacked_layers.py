"""A convolution, pooling and a linear layer on ciphertexts, with no round trip between them.

Only linear steps can be stacked like this. For a model with activations, use pcmm.convert.
"""

import torch
from torch import nn

import pcmm_torch as pcmm

torch.manual_seed(0)
conv, linear = nn.Conv2d(1, 4, 5, stride=2), nn.Linear(4 * 6 * 6, 10)
model = nn.Sequential(conv, nn.AvgPool2d(2), nn.Flatten(), linear)
image = torch.rand(1, 1, 28, 28)

stack = nn.Sequential(
    pcmm.EncryptedConv.from_float(conv),
    nn.AvgPool2d(2),
    nn.Flatten(),
    pcmm.EncryptedLinear.from_float(linear),
)

# Each step widens the integers, and only those up to 2**40 can be decrypted: start with few bits.
key = pcmm.SecretKey.generate()
enc = key.public_key.encrypt(image, max_abs=1.0, bits=8)
for layer in stack:
    enc = layer(enc)
    print(f"{type(layer).__name__:16} {tuple(enc.shape)!s:16} {enc.bound.bit_length()} bits")

print(f"largest difference from float: {(key.decrypt(enc) - model(image)).abs().max():.4f}")
