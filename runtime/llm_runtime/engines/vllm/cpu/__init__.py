"""The CPU backend, which targets vLLM's newest CPU build, 0.32.

Nothing outside this package depends on that release. `worker` installs faster layers and sizes the
KV cache for a container. The patches here fix 0.32's model runner, which 0.36 has removed, so
delete them on upgrading to a CPU build of 0.36 or later.
"""
