"""Benchmarks and kernel inspection. Run `python -m fusestep.bench --help`; nothing here is public API."""
