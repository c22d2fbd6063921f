"""Builds a service's status and Events as pure functions of the reconcile outcome.

The same state always gives the same status, so the reconciler writes it only on a change.
"""
