"""Checks a model in a small Job before any pod requests a GPU for it.

`job` builds the Job, `attempt` reads its progress, and `evaluation` converts its report into a
result that is stored in the status. A Job that cannot run delays the pods only until a timeout.
"""
