"""Runners, which execute a model's forward passes for the scheduled chunks.

`paged` batches decoders over a paged KV cache, and `encoder_decoder` extends it to T5. `sequential`
is the fallback for all other generative models, and `embedding` pools hidden states. Every rank has
one runner, and all ranks make the same calls on it.
"""
