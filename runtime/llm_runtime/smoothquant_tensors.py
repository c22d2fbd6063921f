"""The names of the tensors that a SmoothQuant checkpoint stores for each linear layer.

They are part of the file format: weight = qweight * w_scales / input_smooth_scale.
"""

QWEIGHT_TENSOR = "qweight"
SCALES_TENSOR = "w_scales"
SMOOTHING_TENSOR = "input_smooth_scale"
LAYER_TENSORS = (QWEIGHT_TENSOR, SCALES_TENSOR, SMOOTHING_TENSOR)
