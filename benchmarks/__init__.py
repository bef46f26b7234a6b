"""Side-by-side timings. Run `python -m benchmarks --help` from the root of the repository."""
