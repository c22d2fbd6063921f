"""Engine-independent weight quantization.

`int8` and `nf4` quantize weights and provide CPU matmuls, with the activation kernels in
`activations`. `quantize` implements `llmservice quantize`: it runs the model on calibration text
(`calibration`), searches for SmoothQuant factors (`smoothing`) and writes the file that
`checkpoint` validates. `checkpoint` does not import torch, so validation is fast.
"""
