"""Estimates a model's memory from its headers, and whether it fits on given GPUs.

`inspection.inspect_model` is the entry point for preflight and for `llmservice inspect`. It reads a
`ModelMetadata` from a directory or the hub, checks engine support, computes a `MemoryFootprint` for
each rank, and compares that with the GPU table in a `GpuFit`. The estimate is approximate, so a
model is rejected only if it certainly cannot fit. The engines take their dtype, quantization mode
and context length from the same modules, so the estimate matches what they load.
"""
