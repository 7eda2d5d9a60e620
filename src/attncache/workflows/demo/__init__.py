"""The demo: extraction, training and a page of results, in one call."""
