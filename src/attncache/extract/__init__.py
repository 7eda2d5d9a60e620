"""Teachers, and the runner that writes their outputs into a cache."""
