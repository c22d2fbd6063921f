# While no replica is ready, requests fall back to a hosted model. First:
#   kubectl create secret generic qwen-keys --from-literal=web="$(openssl rand -hex 24)"
#   kubectl create secret generic anthropic --from-literal=key="$ANTHROPIC_API_KEY"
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
  autoscaling: {minReplicas: 0, maxReplicas: 2}
  router:
    # Or another LLMService of the namespace: {service: qwen-small}
    fallback:
      hosted:
        apiType: anthropic_message
        modelName: claude-haiku-4-5
        keySecretRef: {name: anthropic}
