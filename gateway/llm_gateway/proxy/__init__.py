"""The path of a proxied request.

ProxyHandler authenticates a request, resolves its model and applies rate limits. RequestForwarder
sends it to a replica, and retries or resumes it on another after a failure. Bodies are never fully
decoded: InferenceRequest reads only the routing fields, and the response parsers look only for
event boundaries, usage and token checkpoints.
"""
