# A model on an existing volume claim, served by two pods with one A10 each.
apiVersion: llmservice.dev/v1alpha1
kind: LLMService
metadata:
  name: qwen
spec:
  model:
    pvc: {claimName: models}
    path: Qwen2.5-7B-Instruct
  gpu: {type: A10, count: 1}
  replicas: 2
  env:
    - {name: MODEL_ID, value: qwen}
  resources:
    requests: {cpu: 4, memory: 32Gi}
