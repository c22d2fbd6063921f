"""The gateway process: configuration, startup, routing and shutdown.

The CLI builds a validated GatewayConfig and calls run_gateway. GatewayComponents creates the pools
and their background tasks. GatewayApp passes inference requests to the proxy and serves probes,
metrics and model lists itself, so those never trigger a scale from zero.
"""
