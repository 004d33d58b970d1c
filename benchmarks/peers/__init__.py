"""Other libraries on the four standard workloads."""
