# A model on Tencent Cloud's CFS, quantized while it loads. The operator creates the volume.
apiVersion: llmservice.dev/v1alpha1
kind: LLMService
metadata:
  name: baichuan
spec:
  image: angel-vllm
  model:
    cfs: {host: cfs.internal.example}
    path: /models/Baichuan2-13B-Chat
  gpu: {type: A10, count: 2}
  env:
    - {name: QUANTIZATION, value: ifq}
