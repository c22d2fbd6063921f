"""OpenAI's Responses API and Anthropic's Messages API, as translations of chat completions.

A request becomes a chat request and a `ResponseWriter`. The runtime feeds the writer from its own
deltas, and the gateway from an upstream's chat response. These modules do no I/O.
"""
