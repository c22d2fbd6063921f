# A gated model from the hub, on as many L20s as it needs. First:
#   kubectl create secret generic huggingface --from-literal=token=hf_...
apiVersion: llmservice.dev/v1alpha1
kind: LLMService
metadata:
  name: llama3
spec:
  model:
    huggingface:
      id: meta-llama/Llama-3.1-8B-Instruct
      tokenSecretRef: {name: huggingface}
  gpu: {type: L20}
  env:
    - {name: MODEL_ID, value: llama3}
