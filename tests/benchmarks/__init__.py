"""Time and memory compared with peer libraries. Run `python -m tests.benchmarks --help`."""
