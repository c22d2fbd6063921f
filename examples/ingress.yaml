# Served with API key authentication at https://llm.example.com/qwen/v1. First:
#   kubectl create secret generic qwen-keys --from-literal=web="$(openssl rand -hex 24)"
apiVersion: llmservice.dev/v1alpha1
kind: LLMService
metadata:
  name: qwen-public
spec:
  model:
    pvc: {claimName: models}
    path: Qwen2.5-7B-Instruct
  gpu: {type: A10}
  replicas: 2
  apiKeys: {secretName: qwen-keys}
  ingress:
    host: llm.example.com
    path: /qwen
    tlsSecretName: llm-example-com
  rollout: {drainSeconds: 600}
