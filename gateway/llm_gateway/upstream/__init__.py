"""The replicas behind the gateway, and the model names that resolve to them.

ModelRegistry maps a name to a ReplicaPool or a hosted model. A pool balances load over its ready
replicas, and queues requests while it has none. Each Replica runs its own health checks, whose
timeouts exclude event loop lag so that an overloaded gateway does not eject healthy replicas.
"""
