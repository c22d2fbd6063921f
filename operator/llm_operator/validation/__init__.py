"""Validation that the CRD schema cannot express.

These checks depend on the operator's configuration, the runtime's settings or the merged pod spec.
The reconciler and `llmservice render` both run them.
"""
