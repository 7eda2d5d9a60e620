"""Priming (Rosenfeld et al., 2018): condition a frozen student on the expected classes."""
