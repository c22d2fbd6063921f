"""The Kubernetes operator, which reconciles each `LLMService` into the objects that serve it.

Watches fill a cache. Each reconcile builds the observed state from that cache, computes a plan with
pure functions, and applies it. `api` defines the resource, `manifests` builds the desired objects,
and `controller` runs the reconcile loop.
"""
