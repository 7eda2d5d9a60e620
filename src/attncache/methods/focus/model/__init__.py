"""The FOCUS network (You et al., arXiv 2501.05238)."""
