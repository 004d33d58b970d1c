"""What `pcmm bench` measures. The repository's benchmarks build on the same pieces."""
