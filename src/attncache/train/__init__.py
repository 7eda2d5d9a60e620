"""The training loop, its objective and its losses."""
