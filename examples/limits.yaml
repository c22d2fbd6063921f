# Each key has its own rate limits, and the shared gateway serves the model as NAMESPACE/qwen. First:
#   kubectl create secret generic qwen-keys --from-literal=web="$(openssl rand -hex 24)"
apiVersion: llmservice.dev/v1alpha1
kind: LLMService
metadata:
  name: qwen
spec:
  model:
    pvc: {claimName: models}
    path: Qwen2.5-7B-Instruct
  gpu: {type: A10}
  apiKeys: {secretName: qwen-keys}
  router:
    shared: true
    limits:
      requestsPerMinute: 600
      tokensPerMinute: 200000
      concurrentRequests: 8
