"""Benchmarks and the chaos run. See docs/performance.md."""
