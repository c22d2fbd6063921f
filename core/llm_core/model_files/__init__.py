"""Reads and validates a model's files, without loading weights or importing torch.

Preflight, the CLI and the runtime run the same checks, so a wrong path or an incomplete copy is
reported in seconds, with the same message everywhere. Only JSON files and the headers of weight
files are parsed. Each failure is a `ModelError` that names the file and the fix.
"""
