"""Command-line wiring and printing. Commands import their implementations lazily."""
