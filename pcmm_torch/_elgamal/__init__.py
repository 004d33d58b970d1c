"""EC-ElGamal on P-256: its keys, its points, and the backends that compute with them."""
