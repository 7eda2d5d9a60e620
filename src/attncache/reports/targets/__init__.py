"""Score and visualise the training targets in a cache."""
