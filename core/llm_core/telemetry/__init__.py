"""Request ids, the request log and OpenTelemetry spans, for the runtime and the gateway.

The middleware creates one `RequestRecord` for each request. The layers that every route shares
(authentication, queues, forwarding and usage) fill it in, so a new route needs no code here.
"""
