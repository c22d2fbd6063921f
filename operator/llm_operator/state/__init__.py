"""Read-only views of a service's observed state.

`ObservedState` is the snapshot that one reconcile works on. The other modules derive the state of
the workload, groups, routers and revisions from it, without calling the API server.
"""
