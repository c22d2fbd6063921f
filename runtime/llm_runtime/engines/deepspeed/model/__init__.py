"""Loads one rank's shard of a model onto its device.

`loader` reads the model with transformers, `sharded_model` has DeepSpeed shard it, and `layers`
then replaces its linear layers with ones that use faster `kernels` and apply `lora` adapters.
"""
