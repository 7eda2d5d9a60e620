"""Score label maps on benchmarks: the evaluator, metrics and result files."""
