"""Startup and shutdown of the server process.

`launch` validates the settings, binds the ports and starts the engine processes before it imports
the API, so that errors are reported early and the slow imports run in parallel. `lifecycle` then
runs the HTTP server until it has drained after a signal, or the engine has failed.
"""
