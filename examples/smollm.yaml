apiVersion: llmservice.dev/v1alpha1
kind: LLMService
metadata:
  name: smollm
spec:
  model:
    hostPath: {path: /var/lib/models}
    path: SmolLM2-135M-Instruct
  env:
    - {name: MODEL_ID, value: smollm}
  resources:
    requests: {memory: 2Gi}
    limits: {memory: 4Gi}
