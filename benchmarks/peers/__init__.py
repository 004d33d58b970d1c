"""Other libraries on the four standard workloads. They run in an environment of their own."""
