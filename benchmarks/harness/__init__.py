"""What the benchmarks share: loads to send, the 8B shape, and how results are printed."""
