"""The gateway's use of the Kubernetes API.

ListWatcher lists and watches objects through a minimal in-cluster client, and keeps its last state
during an API server outage. It discovers a router's replicas, the peers that share its rate limits,
and the shared gateway's tenants. DemandReporter writes a router's request count to a Lease, from
which the operator autoscales the service.
"""
