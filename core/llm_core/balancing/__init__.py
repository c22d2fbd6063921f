"""Prefix-aware load balancing, across the gateway's replicas and the runtime's workers.

A prompt is reduced to a chain of block hashes. `PrefixIndex` records which targets received each
prefix, as an estimate of their KV caches, and `Balancer` selects the target with the lowest cost.
Balancers share no state: they rank targets by rendezvous hashing, and may query the first few for
prefixes that other balancers sent. The package does no I/O and reads no clock.
"""

from llm_core.balancing.balancer import Balancer, InFlightRequest, RemotePrefixMatch, Target
from llm_core.balancing.prefix_index import PromptHashes, hash_prompt_blocks

__all__ = [
    "Balancer",
    "InFlightRequest",
    "PromptHashes",
    "RemotePrefixMatch",
    "Target",
    "hash_prompt_blocks",
]
