"""FOCUS (You et al., 2025): foreground segmentation."""
