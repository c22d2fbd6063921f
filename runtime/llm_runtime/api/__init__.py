"""The OpenAI-compatible HTTP API, shared by all engines.

`app` defines the routes. Each POST route has a `prepare_*` function that parses and validates the
body, converts it to `EngineRequest`s and returns an async generator of the response.
`request_handler` calls that function, in a thread if the body is large, and sends what the
generator yields. Chat and text completions share `generation`, whether streaming or not.
"""
