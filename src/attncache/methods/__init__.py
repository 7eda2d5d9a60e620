"""Companion methods. Each package has its own model, data loader, objective and metrics."""
