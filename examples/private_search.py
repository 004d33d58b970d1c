"""Score an encrypted query against 10,000 stored embeddings.

The server learns neither the query nor the scores. Fetching a result afterwards would show which
one won, so that step needs protection of its own.

This is for an index that its owner will not hand out. A small one that is public is better
downloaded and searched in the clear, which is far faster and shows the server nothing.
"""

import torch
import torch.nn.functional as F

import pcmm_torch as pcmm

# Random unit vectors stand in for a sentence encoder's. The query is a noisy copy of one of them.
torch.manual_seed(0)
embeddings = F.normalize(torch.randn(10_000, 384))
query = F.normalize(embeddings[4321] + 0.05 * torch.randn(384), dim=0)

# The server's index is a linear layer with a row for each embedding.
index = pcmm.EncryptedLinear.from_float(embeddings, weight_bits=8)

key = pcmm.SecretKey.generate()
request = key.public_key.encrypt(query, max_abs=1.0).to_bytes()

reply = index(pcmm.EncryptedTensor.from_bytes(request)).to_bytes()

scores = key.decrypt(pcmm.EncryptedTensor.from_bytes(reply))
print(f"sent {len(request) / 1000:.0f} kB, received {len(reply) / 1000:.0f} kB")
for score, row in zip(*scores.topk(3), strict=True):
    print(f"embedding {row:4}: cosine {score:.3f} (float {embeddings[row] @ query:.3f})")
print(f"largest difference from float: {(scores - embeddings @ query).abs().max():.4f}")
