"""Labelled datasets: layouts, class names, masks and example crops."""
