"""The control loop: watch, queue, plan, apply and report.

Watches fill `ObjectCache`, whose changes add service keys to `WorkQueue`. On the elected leader,
`Reconciler` builds a plan as a pure function of the observed state, applies it, and writes the
status.
"""
