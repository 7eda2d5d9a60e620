"""Extract DeCLIP+'s teachers once, then train from the cache alone."""

import lazy_loader

# `__init__.pyi` lists the exports. They load on first use, so `--help` does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
