"""Render label maps and heatmaps as images."""
