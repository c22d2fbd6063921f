"""Programs that run in pods, where the rest of e2e cannot be imported.

`call`, `load` and `sdk` are mounted into a client pod from a ConfigMap and print JSON lines, which
`e2e.clients` parses. `fake_runtime` is copied alone into a model directory, and imports only what
the runtime image has.
"""
