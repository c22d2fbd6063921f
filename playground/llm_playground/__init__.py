"""The web UI at `/` and its routes, which the runtime and the gateway both serve.

`PlaygroundApp` wraps a server's ASGI application. It serves the static files, which need no build
step, and the routes that the server supplies. A chat is forwarded in-process to the server's own
OpenAI API with the caller's headers, so API keys, rate limits and metrics apply to it unchanged.
"""
