"""Benchmarks, run from the repository root. They need no network."""
