"""Run directories, serialization, loading of trained students, export and model cards."""
