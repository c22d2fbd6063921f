"""Hosted models: third-party provider APIs served through the gateway's OpenAI API.

HostedModelCatalog builds a HostedModel from each entry of the endpoints file. For each request, the
model calls its provider's async generator, which yields provider-independent Delta and Usage
values. ChatResponseEncoder encodes these in OpenAI's format, and provider errors are translated
with the API key redacted. docs/guides/add-a-provider.md describes the extension API.
"""

from llm_gateway.hosted.call import Call, events, lines
from llm_gateway.hosted.catalog import HostedModelCatalog
from llm_gateway.hosted.deltas import Delta, ToolCall, Usage
from llm_gateway.hosted.endpoint import EndpointConfig
from llm_gateway.hosted.errors import ProviderError
from llm_gateway.hosted.model import HostedModel
from llm_gateway.hosted.providers import register_provider

__all__ = [
    "Call",
    "Delta",
    "EndpointConfig",
    "HostedModel",
    "HostedModelCatalog",
    "ProviderError",
    "ToolCall",
    "Usage",
    "events",
    "lines",
    "register_provider",
]
