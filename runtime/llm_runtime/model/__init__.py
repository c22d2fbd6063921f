"""The state of the served model in the server process.

A `ModelProvider` tracks readiness and in-flight requests, and gives each request an immutable
`ServedModel`: the prompt builder, worker pool, sampling defaults and fingerprint. `ModelManager` is
the provider of a server with one model. It resolves the files, and loads the tokenizer and engines.
"""
