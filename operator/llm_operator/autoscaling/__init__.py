"""Computes a service's replica count from the load that its routers report.

Routers write demand records to a Lease. `load` aggregates them, and `autoscaler` scales up
immediately and scales down after a stabilization window or the idle timeout.
"""
