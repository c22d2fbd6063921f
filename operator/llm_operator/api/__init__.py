"""The `LLMService` resource as pydantic models.

The CRD and docs/reference/resource.md are generated from these models, and field docstrings become
their descriptions. Each `ValidationRule` pairs a CEL expression with a Python predicate, so the API
server and offline validation reject the same specs.
"""
