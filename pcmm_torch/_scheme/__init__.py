"""What an additively homomorphic scheme must offer, and the list of schemes."""
