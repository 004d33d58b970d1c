"""Ramapragada and Banerjee, "Fast Plaintext-Ciphertext Matrix Multiplication from Additively
Homomorphic Encryption" (IACR CiC 2(1), 2025), reproduced."""
