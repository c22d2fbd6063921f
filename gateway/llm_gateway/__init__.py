"""The gateway: an OpenAI-compatible reverse proxy for replicas and hosted models.

The same code runs as a service's router, as the cluster's shared gateway, and standalone. Each
subpackage imports only from lower layers: `server` assembles the process; `proxy` forwards
requests, `arena` runs blind comparisons and `discovery` talks to Kubernetes; `access` authenticates
and rate-limits; `upstream` tracks replicas; `hosted` calls provider APIs.
"""
