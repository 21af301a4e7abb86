"""Benchmarks. `python -m benchmarks --help` lists them, and docs/performance.md holds the results."""
