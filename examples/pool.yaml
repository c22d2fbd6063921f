# Two models on one pool of GPUs. Adding, changing or removing a service restarts nothing.
#   kubectl create secret generic a10-keys --from-literal=support.alice=KEY
apiVersion: llmservice.dev/v1alpha1
kind: LLMPool
metadata:
  name: a10
spec:
  storage:
    cfs: {host: 10.0.0.8}
  gpu: {type: A10}
  replicas: 6
---
apiVersion: llmservice.dev/v1alpha1
kind: LLMService
metadata:
  name: support
spec:
  pool: a10
  model: {path: /models/support-v3}
  apiKeys: {secretName: a10-keys}
  router:
    limits: {requestsPerMinute: 600}
---
apiVersion: llmservice.dev/v1alpha1
kind: LLMService
metadata:
  name: sql
spec:
  pool: a10
  model: {path: /models/sql-v1}
  env:
    - {name: MAX_MODEL_LEN, value: "8192"}
