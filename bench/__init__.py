"""Benchmarks and kernel inspection: `python -m fusestep.bench --help`. Nothing here is for import."""
