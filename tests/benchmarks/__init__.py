"""Speed, memory and accuracy: `python -m tests.benchmarks <name> <data folder>`."""
