"""Serves several models of one architecture from one vLLM engine.

`swapper` replaces the model between requests, and keeps the KV cache's buffers and the CUDA graphs.
Each rank holds the other models in its backend's `WeightStore`. A model enters the store through
`staging`, which builds a second instance with the loader that a standalone server uses. Tied,
packed and quantized tensors are therefore never patched up after a reload: they are the loader's
own output.
"""
