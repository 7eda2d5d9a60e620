"""Segment images with a student: classifiers, sliding windows, smoothing and mask output."""
