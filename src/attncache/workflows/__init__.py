"""Workflows that span extraction and training."""
