"""The on-disk cache. `docs/cache-format.md` is its specification. Reads do not import torch."""
