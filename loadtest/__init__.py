"""Load tests, the benchmark and the chaos run."""
