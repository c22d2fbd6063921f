"""The OpenAI wire format, as the runtime, the gateway and the playground share it.

These modules encode and parse messages, server-sent events and error bodies, and do no I/O. The
complete request types belong to the runtime, since the gateway reads only a few of their fields.
"""
