"""Kubernetes API access and object helpers, with no reconcile logic.

Objects stay plain JSON dictionaries. `objects` gives them static types, `accessors` reads them,
`client` sends requests, and `drift` and `strategic_merge` compare and patch them.
"""
