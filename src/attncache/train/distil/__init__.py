"""Distillation of the cached teachers into a student: its batches, objective and losses."""
