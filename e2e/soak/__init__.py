"""The soak test: mixed traffic on real replicas, while one component after another is killed.

`run` starts the load and attributes each failed request to the preceding fault. `faults` injects
the faults, and `memory` samples each pod's resident memory to reveal leaks.
"""
