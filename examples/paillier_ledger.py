"""Weighted totals too large for EC-ElGamal, on balances that an existing `phe` client encrypted.

Needs, in a clone: pip install '.[paillier]' phe
"""

import phe

import pcmm_torch as pcmm
from pcmm_torch import paillier

# The owner uses phe, as before. Balances are in billionths of a coin.
public_key, private_key = phe.generate_paillier_keypair(n_length=2048)
balances = [4_200_000_000_000_000, -75_000_000_000, 913_000_000_000_123]
sent = [public_key.encrypt(balance) for balance in balances]

# The valuer prices them under two scenarios, and sees only ciphertexts.
prices = [[1_250_000, 98_000_000, 31], [1_190_000, 104_500_000, 44]]
totals = pcmm.Plan.compile(prices) @ paillier.from_phe(sent, max_abs=10**16)
reply = paillier.to_phe(totals)

# The owner reads the reply with phe, or with the same key in this package.
values = [private_key.decrypt(number) for number in reply]
assert values == paillier.SecretKey.from_phe(private_key).decrypt(totals).tolist()
assert values == [sum(p * b for p, b in zip(row, balances, strict=True)) for row in prices]
for scenario, value in enumerate(values, 1):
    print(f"scenario {scenario}: {value:,} ({value.bit_length()} bits, exact)")
