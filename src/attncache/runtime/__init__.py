"""Devices, distributed execution, worker threads, signals and progress reporting."""
