"""What the benchmarks share: measuring, another checkout, test video and models."""
