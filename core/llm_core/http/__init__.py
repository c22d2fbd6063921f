"""The HTTP plumbing that the runtime and the gateway share.

Both are plain ASGI applications on uvicorn. These modules bound what a peer can consume (header
size, body size, total body memory and read time), check API keys, and send errors in OpenAI's
format. `listener` and `urls` import no third-party library, so startup errors are reported quickly.
"""
