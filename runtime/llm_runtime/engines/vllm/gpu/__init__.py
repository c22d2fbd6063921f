"""The GPU backend, which targets vLLM's latest release.

It configures what vLLM ships: the current model runner, asynchronous scheduling, CUDA graphs,
suffix drafting and KV offload. Each patch names the upstream bug that it fixes.
"""
