"""Serves many models from one directory tree, on devices that hold only some of them at once.

`manager` maps a request to a model in the `catalog`, and `preparation` reads that model's files
into a version with three keys: its own, its weights' and its engine's. `scheduler` queues requests
for versions that are not loaded, and asks `placement` which engine to swap or stop for each.
`load_history` delays a failed version's disruptive retries. An `engine_slot` is one engine
process, taken from `worker_supply`. `device_memory` and `host_cache` account for the memory of the
devices and of the host.
"""
