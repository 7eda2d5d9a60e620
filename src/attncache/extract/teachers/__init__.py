"""The frozen models whose outputs are cached, one in each file."""
