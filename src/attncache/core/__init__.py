"""Configuration, geometry, target refinement, errors and file I/O."""
