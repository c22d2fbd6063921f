# Scales to zero while idle. A request to http://qwen:8501 is queued during the cold start.
apiVersion: llmservice.dev/v1alpha1
kind: LLMService
metadata:
  name: qwen
spec:
  model:
    pvc: {claimName: models}
    path: Qwen2.5-7B-Instruct
  gpu: {type: A10}
  autoscaling:
    minReplicas: 0
    maxReplicas: 4
    targetConcurrency: 16
    idleSeconds: 900
