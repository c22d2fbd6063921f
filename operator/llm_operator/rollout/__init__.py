"""Decides which version a service's pods run, and how they are updated.

`progress` is the state machine, stored in `status.rollout`. `capacity` decides when to replace pods
in place, `groups` restarts multi-node groups as units, and `file_changes` starts a new version when
the model files change. All are pure functions of the observed state.
"""
