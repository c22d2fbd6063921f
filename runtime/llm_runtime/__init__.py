"""The inference server that runs in the model images.

One server process handles HTTP, prompts and detokenization. The model runs in separate engine
processes (vLLM or DeepSpeed) that exchange only token ids with it. Imports run one way: `server`
starts everything; `api` and `distributed` use `model`, the state of the loaded model; `model` uses
`output_processing` and `engines`; and these use `quantization`, `speculative`, `prompts`,
`families` and `weight_loading`.
"""
