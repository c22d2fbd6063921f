"""Benchmarks that compare llmservice with its peers in the same run; see README.md.

Each scenario measures its contenders in alternating rounds and yields `BenchmarkResult`s, which are
printed as Markdown table rows. `gpu` and `router` have entry points of their own.
"""
