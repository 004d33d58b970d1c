"""What a converted model encrypts, what it costs, and how far it is from the float model."""
