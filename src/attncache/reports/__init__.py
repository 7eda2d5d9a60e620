"""Ablation reports, and the scorer and viewer of a cache's training targets."""
